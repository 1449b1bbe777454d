// What the BTL's component shares with the PML's.
#pragma once

#include <string_view>

#include "mca/ompi.hpp"

namespace vrdma::mca {

/// For opal_progress().
int progress() noexcept;

/// Open MPI's macros for this are C initialisers that C++ does not take.
mca_base_component_t describe(std::string_view project, std::string_view framework,
                              int framework_major, int framework_minor) noexcept;

}  // namespace vrdma::mca
