// What the stand-in libcuda offers tests besides CUDA's own calls.
//
// It shows logic, never speed. Device addresses fault when the CPU touches them; copies run late,
// so a missing wait shows as wrong data; freed addresses are reused at once; contexts belong to
// threads; there are two GPUs; and any call can be made to fail.
#pragma once

#include <cstdint>

struct StandinCounts {
    // Of cuMemcpyAsync, which is what Open MPI and vrdma call.
    std::uint64_t copies_to_host;
    std::uint64_t copies_to_device;
    std::uint64_t largest_copy;
    std::uint64_t most_in_flight;
    std::uint64_t unpinned_bytes;
    /// Calls that block until the device has caught up.
    std::uint64_t waits;
    // The rest describe the present, and standin_reset() leaves them.
    std::uint64_t registered_bytes;
    std::uint64_t contexts;
};

extern "C" {
StandinCounts standin_counts();
void standin_reset();
/// From its `nth` call on, `function` fails; 0 mends it. The variable VRDMA_STANDIN_FAIL=FUNCTION
/// does so from the start.
void standin_fail(const char* function, unsigned nth);
}
