// How far apart the two ranks' cores are. A host may move a virtual machine's cores between
// chiplets at any time, which changes the time of a cache line fivefold and swamps any comparison.
#pragma once

#include <functional>

#include "bench/options.hpp"

namespace vrdma::bench {

struct Figure {
    double seconds = 0;
    /// With --near, "near" or "far". Otherwise it is empty.
    const char* cores = "";
};

/// Calls `measure` until the ranks' distance is the same before and after it, as far as --near
/// tells, and within --distance. Both ranks call this. Throws std::runtime_error if that takes too
/// long, or if they are on different nodes.
Figure at_distance(const Options& options, int rank, const std::function<double()>& measure);

}  // namespace vrdma::bench
