// The messages of windows. Each names its window by a number that all of its ranks have agreed on.
// A lane delivers them in order and exactly once, through a failover too, and accumulates get both
// properties from that.
#pragma once

#include "core/float_mode.hpp"
#include "core/wire.hpp"

namespace vrdma::windows {

/// What an access does to its bytes. Higher numbers are MPI's reductions, which only the glue
/// knows.
namespace effect {
inline constexpr std::uint8_t none = 0;
inline constexpr std::uint8_t replace = 1;
/// Its data is the new value, and then the one that the old value must equal.
inline constexpr std::uint8_t compare_and_swap = 2;
inline constexpr std::uint8_t first_reduction = 3;
}  // namespace effect

enum class Response : std::uint8_t {
    none,
    receipt,  // a Reply
    old_data  // a Reply with the bytes as they were
};

/// What is done to the bytes, and for a reduction, in which type and mode.
struct Change {
    std::uint16_t type;
    FloatMode mode;
    std::uint8_t effect;
    Response response;
    std::array<std::uint8_t, 2> reserved;
};

/// Origin to target, with tag::access. Its Rows follow, and then its data. With no rows, the bytes
/// lie side by side from `address` on. One of no bytes serves to ask for a receipt.
struct AccessHead {
    std::uint64_t window;
    std::uint64_t address;
    std::uint32_t size;
    std::uint32_t rows;
    Change change;
};

struct Rows {
    std::uint64_t address;
    std::uint32_t width;
    std::uint32_t height;
    std::int64_t stride;
};

/// Target to origin, with tag::reply, once that access and all before it have been carried out.
struct Reply {
    std::uint64_t window;
    std::uint64_t refused;  // one of those since the last Reply lay outside the window
};

enum class Verb : std::uint64_t {
    locate,  // asks for a Location
    lock_shared,
    lock_exclusive,
    grant,
    unlock,
    post,
    complete
};

/// Either way, with tag::signal. The range is that of a locate in a dynamic window.
struct Signal {
    std::uint64_t window;
    Verb verb;
    std::uint64_t address = 0;
    std::uint64_t size = 0;
};

/// Target to origin, with tag::location: its memory, or the attached region that holds the range.
struct Location {
    std::uint64_t window;
    std::uint64_t base;
    std::uint64_t size;  // 0 if there is no such region
    std::uint64_t unit;  // of displacements
    Handle handle;
};

/// For the trace.
constexpr const char* name_of(Tag tag) {
    constexpr std::array names{"Access", "Reply", "Signal", "Location"};
    return names[tag - tag::access];
}

}  // namespace vrdma::windows
