// The plan of each of MPI's collectives that vrdma has. Across nodes each has two levels: the ranks
// of a node work together, and one of them at a time exchanges any given byte with other nodes.
#pragma once

#include "ompi/mca/coll/vrdma/plans/plan.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"

namespace vrdma::coll {

enum class Kind : std::uint8_t {
    barrier,
    bcast,
    reduce,
    allreduce,
    reduce_scatter,
    allgather,
    alltoall
};

constexpr bool reduces(Kind kind) {
    return kind == Kind::reduce || kind == Kind::allreduce || kind == Kind::reduce_scatter;
}

/// All that a plan depends on, beside the topology. Sizes are in bytes.
struct Shape {
    Kind kind = Kind::barrier;
    /// The input is in the output's buffer. That of a bcast always is.
    bool in_place = false;
    /// An operand of a reduction that is not in host memory goes through a copy on the host.
    bool stages_input = false;
    bool stages_output = false;
    /// Each rank's block of an allgather's output is an operand of its own: see listed_block().
    bool lists_blocks = false;
    /// A reduction is cut for GPUs, and not for a CPU's cache. All ranks must agree on this.
    bool is_coarse = false;
    int root = 0;
    /// By how much the blocks that this rank gives to an allgather or an alltoall are shorter than
    /// their slots. MPI forbids that, but Open MPI lets it pass.
    std::size_t shortfall = 0;
    /// The size of all the data. For the last three kinds, it is the size of one rank's block.
    std::size_t size = 0;
    std::size_t element = 1;

    bool operator==(const Shape&) const = default;
};

/// Unless it is empty, `sizes` has the size of each rank's block, in place of Shape::size. Those of
/// an alltoall are the blocks to send and then those to receive, which are all listed operands.
void make_plan(Plan& plan, const Topology& topology, const Shape& shape,
               std::span<const std::size_t> sizes = {});

/// An allreduce of the first byte of the scratch memory.
void make_ballot(Plan& plan, const Topology& topology);

}  // namespace vrdma::coll
