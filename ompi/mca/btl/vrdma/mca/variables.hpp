// The counters as MPI_T performance variables.
#pragma once

#include "core/counters.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {

void register_variables(const mca_base_component_t& component, Counters& counters);

}  // namespace vrdma::mca
