// A thread that is blocked on requests. Open MPI does not tell a PML of that, so we stand in front
// of its functions for MPI_Wait and MPI_Waitall, which its collectives use too. Such a thread
// watches the ring that it needs, and the matching layer learns which peer it cannot go on without.
#pragma once

#include <span>

#include "matching/request.hpp"
#include "openmpi/mpi.hpp"

namespace vrdma::pml {

void start_noting_waits();
void stop_noting_waits();

/// Returns once the request has ended.
void await(ompi_request_t& request) noexcept;

/// What the calling thread is blocked on, if that is one of ours. The caller holds the lock.
matching::Request* blocked_on() noexcept;

/// Set by coll/vrdma. It gives the send or receive that a collective waits for, or null.
inline matching::Request* (*part_of_collective)(ompi_request_t& request) = nullptr;

}  // namespace vrdma::pml
