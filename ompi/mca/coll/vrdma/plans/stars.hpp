// The patterns for a crowded team, in which one rank or each talks to all others to save rounds.
// They are used as those of trees.hpp and blocks.hpp are.
#pragma once

#include "ompi/mca/coll/vrdma/plans/blocks.hpp"

namespace vrdma::coll {

void bcast_in_crowd(Plan& plan, const Team& team, int root, Place data, std::size_t size);

/// For short data. With a size of 0 it is a barrier.
void allreduce_in_crowd(Plan& plan, const Team& team, Place in, Place out, std::size_t size);

/// Each rank sends the block at `own` to all others.
void allgather_directly(Plan& plan, const Team& team, const Partition& blocks, Place data,
                        Place own);

}  // namespace vrdma::coll
