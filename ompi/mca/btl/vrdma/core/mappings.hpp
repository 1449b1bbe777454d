// What kind of memory lies at an address.
#pragma once

#include <cstdint>

namespace vrdma {

/// From `start` up to `end`.
struct AddressRange {
    std::uint64_t start;
    std::uint64_t end;

    [[nodiscard]] bool contains(AddressRange other) const noexcept {
        return start <= other.start && other.end <= end;
    }
    [[nodiscard]] bool overlaps(AddressRange other) const noexcept {
        return start < other.end && other.start < end;
    }
};

/// Whether only a call of this process to the C library can put other pages there. That holds for
/// private anonymous memory and the program's own variables. The pages of a file or of shared
/// memory can be taken by any process that has it open, and the loader unmaps a library by itself.
bool is_private_memory(AddressRange range);

}  // namespace vrdma
