// vrdma-info --check: verified data between every pair of nodes, on every rail.
#pragma once

#include "info/findings.hpp"

namespace vrdma::info {

/// Every rank of MPI_COMM_WORLD calls this, and rank 0 gets the findings. Throws Error.
Findings check_links();

}  // namespace vrdma::info
