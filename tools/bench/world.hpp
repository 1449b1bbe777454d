// The ranks that are timed.
#pragma once

#include <mpi.h>

namespace vrdma::bench {

/// All ranks, unless keep_pair() has chosen two. It is null in the others.
inline MPI_Comm world = MPI_COMM_WORLD;

/// Shows on two cores what a full node costs. Every rank exchanges a message with every other.
/// Ranks 0 and 1 are then bound to a core each, and become the world.
void keep_pair();
/// Every rank calls this after keep_pair(). The others sleep in it until the pair has called it.
void release_pair();

}  // namespace vrdma::bench
