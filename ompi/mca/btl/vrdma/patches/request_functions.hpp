// Open MPI tells a PML nothing of waits and tests, but calls them through a table that can be
// changed. Its own collectives go through that table too.
#pragma once

#include <utility>

#include "openmpi/mpi.hpp"

namespace vrdma::patches {

/// Open MPI's own functions, while ours stand in their place.
inline ompi_request_fns_t usual_request_functions;

inline void replace_request_functions(const ompi_request_fns_t& ours) {
    usual_request_functions = std::exchange(ompi_request_functions, ours);
}

inline void restore_request_functions() {
    ompi_request_functions = usual_request_functions;
}

}  // namespace vrdma::patches
