// Whether jobs will start as their user means them to: the mpirun on PATH, and the btl parameter.
#pragma once

#include "info/findings.hpp"

namespace vrdma::info {

/// Adds any problems, and the command to use. MPI_T must have been started.
void inspect_launcher(Findings& findings, bool has_ports);

}  // namespace vrdma::info
