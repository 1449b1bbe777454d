// MPI's waits and tests. A thread in one polls the port that it needs, waits as the transport does,
// and lets the matching layer know which peer it cannot go on without.
#pragma once

#include <span>

#include "matching/request.hpp"
#include "openmpi/mpi.hpp"

namespace vrdma::pml {

void take_over_waits();

/// Returns once the request has ended.
void await(ompi_request_t& request) noexcept;

/// What the calling thread is blocked on, if that is one of ours. The caller holds the lock.
matching::Request* blocked_on() noexcept;

/// Set by coll/vrdma. It gives the send or receive that a collective waits for, or null.
inline matching::Request* (*part_of_collective)(ompi_request_t& request) = nullptr;

}  // namespace vrdma::pml
