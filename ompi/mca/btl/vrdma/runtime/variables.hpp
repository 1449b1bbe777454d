// The counters as MPI_T performance variables.
#pragma once

#include "core/counters.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {

/// This process's counters. They last through each restart of Open MPI, and are never destroyed.
Counters& counters();

void register_variables(const mca_base_component_t& component);
/// Logs one line for btl_base_verbose, with the counters that are not 0.
void log_variables();

}  // namespace vrdma::mca
