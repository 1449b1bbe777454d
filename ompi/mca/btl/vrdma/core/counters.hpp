// What the transport has done. mca/variables.cpp shows these as MPI_T performance variables.
#pragma once

#include <cstdint>

namespace vrdma {

struct LaneCounters {
    std::uint64_t messages = 0;
    std::uint64_t message_bytes = 0;
    std::uint64_t direct_bytes = 0;
    std::uint64_t staged_bytes = 0;
    std::uint64_t one_sided = 0;
};

struct Counters {
    LaneCounters self, shm, verbs;
    std::uint64_t backlogged = 0;
    std::uint64_t bounce_bytes = 0;
    std::uint64_t bounce_peak = 0;
    std::uint64_t registrations = 0;
    std::uint64_t connections = 0;
    std::uint64_t failures = 0;
    std::uint64_t replays = 0;
    std::uint64_t duplicates = 0;
};

}  // namespace vrdma
