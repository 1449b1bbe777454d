// Settings that were meant for vrdma and that Open MPI ignores: misspelt ones, and openib's.
#pragma once

namespace vrdma::mca {

/// Names the nearest parameter for each, on the job's first rank.
void warn_of_stray_parameters();

}  // namespace vrdma::mca
