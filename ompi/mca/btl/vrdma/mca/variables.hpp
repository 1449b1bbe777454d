// The counters as MPI_T performance variables.
#pragma once

#include "core/counters.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {

void register_variables(const mca_base_component_t& component, Counters& counters);
/// One line for btl_base_verbose, with those that are not 0.
void log_variables();

}  // namespace vrdma::mca
