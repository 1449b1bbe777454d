// What kind of memory lies at an address.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace vrdma {

/// The addresses from `start` up to, but not including, `end`.
struct AddressRange {
    std::uint64_t start;
    std::uint64_t end;

    [[nodiscard]] std::size_t size() const noexcept { return end - start; }
    [[nodiscard]] bool contains(AddressRange other) const noexcept {
        return start <= other.start && other.end <= end;
    }
    [[nodiscard]] bool contains(const void* address) const noexcept {
        return reinterpret_cast<std::uintptr_t>(address) - start < end - start;
    }
    [[nodiscard]] bool overlaps(AddressRange other) const noexcept {
        return start < other.end && other.start < end;
    }
};

/// The mapping of any kind that holds the address, or an empty range.
AddressRange mapping_around(std::uint64_t address);
/// The private anonymous mappings that overlap the range, each whole, in order.
std::vector<AddressRange> anonymous_mappings(AddressRange range);
/// The whole mappings that hold the range, as one. Empty unless all are private and anonymous, and
/// can be read or written.
std::optional<AddressRange> anonymous_extent(AddressRange range);

/// Whether only a system call that the program makes itself can put other pages there. That holds
/// for private anonymous memory and the program's own variables. The pages of a file or of shared
/// memory can be taken by any process that has it open, and the loader unmaps a library by itself.
bool is_private_memory(AddressRange range);

/// The part of the main thread's stack that exists so far, and the program's own variables.
AddressRange main_stack();
AddressRange program_data();
/// Where the heap starts that brk() extends.
std::uint64_t heap_start();

/// The code of the library, or of the program, that has this function.
AddressRange code_around(const void* function);
/// The code of just that function, which its library exports. Empty for null.
AddressRange code_of_function(const void* function);

}  // namespace vrdma
