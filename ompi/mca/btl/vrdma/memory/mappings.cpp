#include "memory/mappings.hpp"

#include <dlfcn.h>
#include <link.h>

#include <fstream>
#include <span>
#include <sstream>
#include <string>

namespace vrdma {
namespace {

struct LoadedSegment {
    AddressRange range{};  // empty if there is none
    bool is_of_program = true;
};

/// A segment of the program that holds the range, or one of a library that overlaps it.
LoadedSegment loaded_segment_at(AddressRange range) {
    struct Search {
        AddressRange wanted;
        LoadedSegment found;
    } search{range, {}};
    const auto look = [](dl_phdr_info* object, std::size_t /*size*/, void* argument) -> int {
        auto& [wanted, found] = *static_cast<Search*>(argument);
        for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
            const std::uint64_t start = object->dlpi_addr + segment.p_vaddr;
            const AddressRange loaded{start, start + segment.p_memsz};
            if (segment.p_type == PT_LOAD &&
                (found.is_of_program ? loaded.contains(wanted) : loaded.overlaps(wanted))) {
                found.range = loaded;
                return 1;
            }
        }
        found.is_of_program = false;  // the loader lists the program first
        return 0;
    };
    dl_iterate_phdr(look, &search);
    return search.found;
}

/// The mappings that overlap the range, and for which `is_wanted(access, name)`. Unless
/// `of_any_kind`, they are private and anonymous.
template <typename Test>
std::vector<AddressRange> list_mappings(AddressRange range, Test is_wanted,
                                        bool of_any_kind = false) {
    std::vector<AddressRange> found;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        std::istringstream fields(line);
        AddressRange mapping{};
        char dash = 0;
        fields >> std::hex >> mapping.start >> dash >> mapping.end;
        if (mapping.start >= range.end) {
            break;
        }
        if (!mapping.overlaps(range)) {
            continue;
        }
        std::string access;
        std::string offset;
        std::string device;
        std::string inode;
        std::string name;
        fields >> access >> offset >> device >> inode >> name;
        const bool is_private = access.ends_with('p') && (inode == "0" || name == "/anon_hugepage");
        if ((is_private || of_any_kind) && is_wanted(access, name)) {
            found.push_back(mapping);
        }
    }
    return found;
}

std::vector<AddressRange> mappings_named(std::string_view wanted) {
    return list_mappings(
        {0, UINT64_MAX},
        [wanted](std::string_view /*access*/, std::string_view name) { return name == wanted; });
}

}  // namespace

std::vector<AddressRange> anonymous_mappings(AddressRange range) {
    return list_mappings(
        range, [](std::string_view /*access*/, std::string_view /*name*/) { return true; });
}

AddressRange mapping_around(std::uint64_t address) {
    const std::vector<AddressRange> found = list_mappings(
        {address, address + 1},
        [](std::string_view /*access*/, std::string_view /*name*/) { return true; }, true);
    return found.empty() ? AddressRange{} : found.front();
}

AddressRange main_stack() {
    const std::vector<AddressRange> found = mappings_named("[stack]");
    return found.empty() ? AddressRange{} : found.back();
}

std::uint64_t heap_start() {
    const std::vector<AddressRange> found = mappings_named("[heap]");
    return found.empty() ? UINT64_MAX : found.front().start;
}

AddressRange program_data() {
    AddressRange data{};
    const auto look = [](dl_phdr_info* program, std::size_t /*size*/, void* found) -> int {
        for (const auto& segment : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
            if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) != 0) {
                const std::uint64_t start = program->dlpi_addr + segment.p_vaddr;
                *static_cast<AddressRange*>(found) = {start, start + segment.p_memsz};
            }
        }
        return 1;  // the loader lists the program first
    };
    dl_iterate_phdr(look, &data);
    return data;
}

std::optional<AddressRange> anonymous_extent(AddressRange range) {
    std::optional<AddressRange> extent;
    // CUDA reserves such addresses for its devices, and hands them out with no system call.
    const auto is_usable = [](std::string_view access, std::string_view /*name*/) {
        return access != "---p";
    };
    for (const AddressRange mapping : list_mappings(range, is_usable)) {
        if (extent && extent->end != mapping.start) {
            return std::nullopt;
        }
        extent = AddressRange{extent.value_or(mapping).start, mapping.end};
    }
    return extent && extent->contains(range) ? extent : std::nullopt;
}

bool is_private_memory(AddressRange range) {
    const LoadedSegment segment = loaded_segment_at(range);
    return segment.range.end != 0 ? segment.is_of_program : anonymous_extent(range).has_value();
}

AddressRange code_of_function(const void* function) {
    Dl_info place{};
    void* symbol = nullptr;
    dladdr1(function, &place, &symbol, RTLD_DL_SYMENT);
    const auto start = reinterpret_cast<std::uintptr_t>(place.dli_saddr);
    return {start, start + (symbol != nullptr ? static_cast<ElfW(Sym)*>(symbol)->st_size : 0)};
}

AddressRange code_around(const void* function) {
    const auto address = reinterpret_cast<std::uintptr_t>(function);
    return loaded_segment_at({address, address + 1}).range;
}

}  // namespace vrdma
