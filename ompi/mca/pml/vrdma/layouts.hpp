// The Layout of each datatype with gaps. It is made from Open MPI's description of the datatype on
// first use, and lasts for as long as the datatype does.
#pragma once

#include "datatypes/layout.hpp"
#include "openmpi/mpi.hpp"

namespace vrdma::pml {

/// Call this after each start of Open MPI, before any layout is asked for.
void start_keeping_layouts();

/// For any count of a committed datatype that has data.
const Layout& layout_of(ompi_datatype_t& type) noexcept;

}  // namespace vrdma::pml
