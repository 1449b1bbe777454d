// Tells the reductions by which Open MPI makes a communicator from those of the program, and one
// communicator's from another's.
//
// Open MPI starts them from its progress, so their order differs from rank to rank, among
// themselves and against the program's. What all ranks share is the order of the calls to
// MPI_Comm_dup and MPI_Comm_idup. An attribute's copy callback runs within those, and numbers each
// duplicate. A reduction's buffers lie in a record of Open MPI's that points to the new
// communicator.
#pragma once

#include <optional>

#include "openmpi/mpi.hpp"

namespace vrdma::patches {

/// From now on, each duplicate of `parent` takes the next number from `count`, which must live as
/// long as the parent does.
void number_duplicates(ompi_communicator_t& parent, std::uint32_t& count);
/// Call this when Open MPI closes its collectives.
void stop_numbering_duplicates();

/// For an allreduce on `parent` into `result`, which the code at `caller` has started. Empty unless
/// it makes a communicator. It is the number of a duplicate, or 0 for any other: those are made by
/// blocking calls, and so one at a time.
std::optional<std::uint32_t> creation_of(const void* caller, const void* result,
                                         const ompi_communicator_t& parent);

}  // namespace vrdma::patches
