// How much of an exchange goes on while the ranks are outside MPI.
#pragma once

#include "bench/options.hpp"

namespace vrdma::bench {

/// In seconds. Each is the median over the rounds, of the slower rank's time.
struct Overlap {
    double alone;   // the exchange with no pause
    double in_mpi;  // its calls, with a pause before the wait
    double delay;   // how much longer the work of that pause took than it does by itself
};

/// Both ranks call it. Throws std::runtime_error if a verified byte is wrong.
Overlap measure_overlap(const Options& options, Test test, std::size_t size, int rank);

}  // namespace vrdma::bench
