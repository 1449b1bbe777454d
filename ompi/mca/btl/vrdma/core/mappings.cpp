#include "core/mappings.hpp"

#include <link.h>

#include <fstream>
#include <span>
#include <sstream>
#include <string>

namespace vrdma {
namespace {

enum Owner : int { nobody, program, library };

Owner loaded_object_at(AddressRange range) {
    struct Search {
        AddressRange range;
        Owner owner = program;  // which the loader lists first
    } search{range};
    const auto look = [](dl_phdr_info* object, std::size_t /*size*/, void* argument) -> int {
        auto& [wanted, owner] = *static_cast<Search*>(argument);
        for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
            const std::uint64_t start = object->dlpi_addr + segment.p_vaddr;
            const AddressRange loaded{start, start + segment.p_memsz};
            if (segment.p_type == PT_LOAD &&
                (owner == program ? loaded.contains(wanted) : loaded.overlaps(wanted))) {
                return owner;
            }
        }
        owner = library;
        return nobody;
    };
    return static_cast<Owner>(dl_iterate_phdr(look, &search));
}

bool is_private_and_anonymous(AddressRange range) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; range.start < range.end && std::getline(maps, line);) {
        std::istringstream fields(line);
        AddressRange mapping{};
        char dash = 0;
        fields >> std::hex >> mapping.start >> dash >> mapping.end;
        if (mapping.end <= range.start) {
            continue;
        }
        std::string access;
        std::string offset;
        std::string device;
        std::string inode;
        std::string name;
        fields >> access >> offset >> device >> inode >> name;
        if (mapping.start > range.start || !access.ends_with('p') ||
            (inode != "0" && name != "/anon_hugepage")) {
            return false;
        }
        range.start = mapping.end;
    }
    return range.start >= range.end;
}

}  // namespace

bool is_private_memory(AddressRange range) {
    const Owner owner = loaded_object_at(range);
    return owner == program || (owner == nobody && is_private_and_anonymous(range));
}

}  // namespace vrdma
