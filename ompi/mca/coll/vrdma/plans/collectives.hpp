// The plan of each of MPI's collectives.
//
// The sizes at which one algorithm gives way to another come from a model of nodes of 128 ranks
// (test/unit/cost_model.hpp), and for two ranks from measurements.
#pragma once

#include <array>

#include "ompi/mca/coll/vrdma/plans/plan.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"

namespace vrdma::coll {

enum class Kind : std::uint8_t {
    barrier,
    bcast,
    reduce,
    allreduce,
    scan,
    exscan,
    reduce_scatter,
    allgather,
    alltoall,
    gather,
    scatter,
    neighbours
};

constexpr bool reduces(Kind kind) {
    return kind >= Kind::reduce && kind <= Kind::reduce_scatter;
}

constexpr bool has_root(Kind kind) {
    return kind == Kind::bcast || kind == Kind::reduce || kind == Kind::gather ||
           kind == Kind::scatter;
}

/// With its article. A Kind from a peer may have any value.
constexpr const char* name_of(Kind kind) {
    constexpr std::array names{"a barrier",        "a broadcast",  "a reduce",
                               "an allreduce",     "a scan",       "an exscan",
                               "a reduce-scatter", "an allgather", "an alltoall",
                               "a gather",         "a scatter",    "a neighbourhood collective"};
    return names.at(static_cast<std::size_t>(kind) % names.size());
}

/// Where an operand lies. Plain is host memory without gaps.
enum class Storage : std::uint8_t { plain, gaps, device };

/// All that a plan depends on, beside the topology and the Lists. Sizes are in bytes.
struct Shape {
    Kind kind = Kind::barrier;
    /// The input is in the output's buffer, or for a scatter the reverse.
    bool in_place = false;
    /// Each block has a size of its own, as in MPI's `v` and `w` forms.
    bool is_uneven = false;
    /// Each rank's block of an allgather's output is an operand of its own: see listed_block().
    bool lists_blocks = false;
    /// The operation of a reduction does not commute.
    bool keeps_order = false;
    /// The data is cut for GPUs, and not for a CPU's cache. All ranks must agree on this.
    bool is_coarse = false;
    /// That of the input, of the output, and the least plain of the listed blocks'.
    std::array<Storage, 3> storages{};
    int root = 0;
    /// By how much this rank's own block is shorter than its slot. MPI forbids that, but Open MPI
    /// lets it pass.
    std::size_t shortfall = 0;
    /// The size of all the data. From reduce_scatter on, it is the size of one rank's block.
    std::size_t size = 0;
    std::size_t element = 1;

    [[nodiscard]] Storage& storage_of(std::uint32_t operand) {
        return storages.at(std::min<std::size_t>(operand, storages.size()) - 1);
    }
    [[nodiscard]] Storage storage_of(std::uint32_t operand) const {
        return Shape(*this).storage_of(operand);
    }
    bool operator==(const Shape&) const = default;
};

/// The size of each block, where they differ.
///
/// For a reduce-scatter and an allgather, there is one for each rank. The root of a gather or a
/// scatter has one for each rank too, and an alltoall has those to send and then those to receive,
/// or in place just one list. These blocks are listed operands.
///
/// A neighbourhood collective has `peers` for the blocks that it sends and then for those that it
/// receives, of which the first is at `first_source`. The blocks are listed operands, except that
/// all sends are of the input if the Shape has a size.
struct Lists {
    std::vector<std::size_t> sizes;
    std::vector<int> peers;
    std::size_t first_source = 0;

    /// The vectors' own comparison would load several elements at once. For those that were just
    /// stored, it would then wait until all earlier stores have left the core.
    bool operator==(const Lists& other) const noexcept {
        const auto same = [](auto one, auto another) { return one == another; };
        return first_source == other.first_source && std::ranges::equal(sizes, other.sizes, same) &&
               std::ranges::equal(peers, other.peers, same);
    }
};

/// A barrier that has a size is an allreduce of the start of the scratch memory.
Plan make_plan(const Topology& topology, const Shape& shape, const Lists& lists = {});

/// Whether the ranks should first find out if all of their operands are on GPUs, and if so take a
/// coarse plan. All ranks get the same answer.
bool needs_ballot(const Topology& topology, const Shape& shape, const Lists& lists);

}  // namespace vrdma::coll
