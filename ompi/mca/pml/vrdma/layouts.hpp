// The Layout of each datatype with gaps. It is made from Open MPI's description of the datatype on
// first use, and lasts for as long as the datatype does.
#pragma once

#include "datatypes/layout.hpp"
#include "openmpi/mpi.hpp"

namespace vrdma::pml {

/// For any count of a committed datatype that has data.
const Layout& layout_of(ompi_datatype_t& type) noexcept;

}  // namespace vrdma::pml
