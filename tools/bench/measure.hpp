// The timed exchanges between ranks 0 and 1.
#pragma once

#include "bench/distance.hpp"

namespace vrdma::bench {

/// Seconds for each message, on rank 0. Throws std::runtime_error if a byte is wrong.
Figure measure(const Options& options, Test test, std::size_t size, int rank);

}  // namespace vrdma::bench
