// How each of vrdma's components describes itself to Open MPI.
#pragma once

#include <string_view>

#include "openmpi/ompi.hpp"

namespace vrdma::mca {

/// Open MPI's macros for this are C initialisers that C++ does not take.
mca_base_component_t describe(std::string_view project, std::string_view framework,
                              int framework_major, int framework_minor) noexcept;

}  // namespace vrdma::mca
