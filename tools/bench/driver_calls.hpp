// The time of each CUDA driver call that vrdma makes for a message, and of each way to wait.
#pragma once

#include "bench/options.hpp"

namespace vrdma::bench {

/// Rank 0 prints a line for each. Both ranks have a context.
void time_driver_calls(const Options& options, int rank);

}  // namespace vrdma::bench
