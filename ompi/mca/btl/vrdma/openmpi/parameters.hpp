// Registering the MCA parameters, and reading them back strictly.
#pragma once

#include "core/settings.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {

/// Accepts any value, so that ompi_info works whatever is set.
void register_parameters(mca_base_component_t& component, mca_btl_base_module_t& module);

/// The text that the user gave for one of parameters().
std::string text_of_parameter(std::string_view name);
/// Also corrects the module's fields where Open MPI misread a value. Throws BadParameter.
Settings read_parameters(const mca_btl_base_module_t& module);
/// ob1 has one set of limits for all peers, so they must suit the one that takes least.
void lower_limits(std::size_t max_message);

}  // namespace vrdma::mca
