// How far apart the two ranks' cores are. A host may move a virtual machine's cores between
// chiplets at any time, which changes the time of a cache line fivefold and swamps any comparison.
#pragma once

#include <functional>

#include "bench/options.hpp"

namespace vrdma::bench {

/// Calls `measure` until a cache line takes the `wanted` nanoseconds from rank to rank both before
/// and after it, and returns that result. Both ranks call this. Throws std::runtime_error after
/// `seconds`, or if they are on different nodes.
double at_distance(Interval wanted, double seconds, int rank,
                   const std::function<double()>& measure);

}  // namespace vrdma::bench
