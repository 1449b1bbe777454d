// The patterns for short data, in which each message holds all of it. Each takes about log2(n)
// rounds for a team of n, and a rank talks to no more than so many others.
//
// A pattern adds its steps to a plan, and ends when all of its messages have. A root is an index in
// the team. Reductions take their operation to commute, and `in` may be the same place as `out`.
#pragma once

#include "ompi/mca/coll/vrdma/plans/plan.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"

namespace vrdma::coll {

void bcast_by_tree(Plan& plan, const Team& team, int root, Place data, std::size_t size);

/// `out` is used only at the root. `element` is the size of one element.
void reduce_by_tree(Plan& plan, const Team& team, int root, Place in, Place out, std::size_t size,
                    std::size_t element);

/// With a size of 0 it is a barrier.
void allreduce_by_doubling(Plan& plan, const Team& team, Place in, Place out, std::size_t size);

}  // namespace vrdma::coll
