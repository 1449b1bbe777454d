#include "ompi/mca/coll/vrdma/plans/collectives.hpp"

#include <array>
#include <numeric>

#include "ompi/mca/coll/vrdma/plans/blocks.hpp"
#include "ompi/mca/coll/vrdma/plans/stars.hpp"
#include "ompi/mca/coll/vrdma/plans/trees.hpp"

namespace vrdma::coll {
namespace {

// Up to this size, an allreduce saves more by having half of the rounds than it loses by sending
// all of the data in each. A pair sends the same amount either way.
constexpr std::size_t longest_doubled = std::size_t{8} << 10U;
constexpr std::size_t longest_doubled_by_pair = std::size_t{16} << 10U;
// A long reduction goes in segments, which bounds its scratch memory. Within a node, a rank's share
// of one stays in its cache from the first round to the last.
constexpr std::size_t share_of_segment = std::size_t{256} << 10U;
constexpr std::size_t longest_segment = std::size_t{8} << 20U;
constexpr std::size_t longest_coarse_segment = std::size_t{16} << 20U;
// From this average size on, an allgather's blocks are worth a message each.
constexpr std::size_t long_block = std::size_t{8} << 10U;
// An alltoall has messages under way to and from this many ranks.
constexpr int peers_at_once = 32;

/// The rank that speaks for this node: the root if it is here, and otherwise the first.
int leader_for(const Topology& topology, int root) {
    return topology.leaders(root)[topology.node_of(topology.me())];
}

bool is_doubled(int ranks, std::size_t size) {
    return size <= (ranks == 2 ? longest_doubled_by_pair : longest_doubled);
}

/// The root's data goes to one rank of each node, and from there to the others.
void bcast(Plan& plan, const Topology& topology, int root, std::size_t size) {
    const int leader = leader_for(topology, root);
    if (leader == topology.me() && topology.nodes() > 1) {
        bcast_in_team(plan, topology.leaders(root), topology.node_of(root), output, size);
    }
    const Team node = topology.neighbours();
    (node.is_crowded ? bcast_in_crowd : bcast_in_team)(plan, node, node.index_of(leader), output,
                                                       size);
}

/// The reverse of bcast(): each node reduces to one rank, and those ranks reduce to the root.
void reduce(Plan& plan, const Topology& topology, int root, Place in, Place out, std::size_t size,
            std::size_t element) {
    const Plan::Scope scope(plan);
    const int leader = leader_for(topology, root);
    const bool leads = leader == topology.me();
    const Place of_node = leads && leader != root ? plan.reserve(size) : out;
    const Team node = topology.neighbours();
    if (node.size() > 1) {
        reduce_in_team(plan, node, node.index_of(leader), in, of_node, size, element);
        in = of_node;
    }
    if (leads && topology.nodes() > 1) {
        reduce_in_team(plan, topology.leaders(root), topology.node_of(root), in, out, size,
                       element);
    }
}

void allreduce_in_team(Plan& plan, const Team& team, Place in, Place out, std::size_t size,
                       std::size_t element) {
    // In doubling each rank works out the result, and a GPU's NaN need not have a CPU's bits.
    if (!plan.is_coarse && is_doubled(team.size(), size)) {
        (team.is_crowded ? allreduce_in_crowd : allreduce_by_doubling)(plan, team, in, out, size);
    } else {
        const Partition blocks(size, element, team.size());
        reduce_scatter_blocks(plan, team, blocks, in, out, element);
        allgather_blocks(plan, team, blocks, out);
    }
}

/// Short data goes up a tree to each node's first rank, among those, and down again. Long data is
/// shared out among as many ranks as the smallest node has. Each then reduces its share with the
/// ranks that have the same one elsewhere, so that the rails of all of them are at work.
void allreduce(Plan& plan, const Topology& topology, Place in, Place out, std::size_t size,
               std::size_t element) {
    if (topology.nodes() == 1 || topology.nodes() == topology.size()) {
        allreduce_in_team(plan, topology.nodes() == 1 ? topology.neighbours() : topology.column(),
                          in, out, size, element);
    } else if (size <= longest_doubled) {
        const Team node = topology.neighbours();
        const int leader = node.index_of(topology.node()[0]);
        reduce_by_tree(plan, node, leader, in, out, size, element);
        if (node.me == leader) {
            allreduce_by_doubling(plan, topology.column(), out, out, size);
        }
        bcast_by_tree(plan, node, leader, out, size);
    } else {
        const Team node = topology.node();
        const Partition shares(size, element, topology.smallest_node());
        reduce_scatter_blocks(plan, node, shares, in, out, element);
        if (const Place share = out + shares.start_of(node.me); shares.size_of(node.me) > 0) {
            allreduce_in_team(plan, topology.column(), share, share, shares.size_of(node.me),
                              element);
        }
        allgather_blocks(plan, node, shares, out);
    }
}

std::size_t segment_of(const Topology& topology, const Shape& shape) {
    if (shape.is_coarse) {  // they are even, as a short one would go through the host
        const std::size_t count = (shape.size - 1) / longest_coarse_segment + 1;
        return ((shape.size / shape.element - 1) / count + 1) * shape.element;
    }
    const std::size_t most = topology.nodes() == 1
                                 ? std::min(share_of_segment * topology.size(), longest_segment)
                                 : longest_segment;
    return std::min(shape.size, most / shape.element * shape.element);
}

/// Has `work(in, out, size)` plan each segment. If an operand is staged, the next segment is copied
/// to the host and the last copied back while the ranks work on this one.
template <typename Work>
void in_segments(Plan& plan, const Topology& topology, const Shape& shape, Work work) {
    const std::size_t segment = segment_of(topology, shape);
    const auto two_buffers = [&](bool is_needed) {
        const Place first = plan.reserve(is_needed ? segment : 0);
        return std::array{first, plan.reserve(is_needed && segment < shape.size ? segment : 0)};
    };
    const auto ins = two_buffers(shape.stages_input);
    const auto outs = two_buffers(shape.stages_output);
    const Place source = shape.in_place ? output : input;
    const auto size_at = [&](std::size_t start) { return std::min(segment, shape.size - start); };
    const auto in_at = [&](std::size_t start) {
        return shape.stages_input ? ins.at(start / segment % 2) : source + start;
    };
    const auto out_at = [&](std::size_t start) {
        return shape.stages_output ? outs.at(start / segment % 2) : output + start;
    };

    plan.copy(in_at(0), source, segment);
    for (std::size_t start = 0; start < shape.size; start += segment) {
        const std::size_t next = start + segment;
        if (shape.stages_input || shape.stages_output) {
            plan.join();
        }
        if (start > 0) {
            plan.copy(output + (start - segment), out_at(start - segment), segment);
        }
        if (next < shape.size) {
            plan.copy(in_at(next), source + next, size_at(next));
        }
        work(in_at(start), out_at(start), size_at(start));
        if (next >= shape.size) {
            plan.copy(output + start, out_at(start), size_at(start));
        }
    }
}

/// The ranks' blocks in the order of the ranks, and the same node by node.
class RankBlocks {
  public:
    RankBlocks(const Topology& topology, std::size_t size, std::span<const std::size_t> sizes)
        : topology_(topology), uniform_(size * topology.size(), 1, topology.size()) {
        if (!sizes.empty()) {
            of_ranks_.resize(sizes.size() + 1);
            std::partial_sum(sizes.begin(), sizes.end(), of_ranks_.begin() + 1);
        }
        if (topology.nodes() == 1) {
            return;
        }
        sorted_starts_.resize(topology.size());
        of_nodes_.resize(topology.nodes() + 1);
        std::size_t end = 0;
        for (const int rank : topology.by_node()) {
            sorted_starts_[rank] = end;
            end += of_ranks().size_of(rank);
            of_nodes_[topology.node_of(rank) + 1] = end;
        }
    }

    [[nodiscard]] Partition of_ranks() const {
        return of_ranks_.empty() ? uniform_ : Partition(of_ranks_);
    }
    [[nodiscard]] Partition of_nodes() const { return Partition(of_nodes_); }
    /// Where a rank's block starts when they lie node by node.
    [[nodiscard]] std::size_t sorted_start_of(int rank) const {
        return topology_.nodes() == 1 ? of_ranks().start_of(rank) : sorted_starts_[rank];
    }

  private:
    const Topology& topology_;
    Partition uniform_;
    std::vector<std::size_t> of_ranks_;
    std::vector<std::size_t> of_nodes_;
    std::vector<std::size_t> sorted_starts_;
};

/// Each node's first rank gets the node's reduction of all blocks. Those ranks then share out the
/// nodes' blocks, and each hands its node's to their owners.
void reduce_scatter_across_nodes(Plan& plan, const Topology& topology, const RankBlocks& blocks,
                                 Place in, std::size_t element) {
    const Partition of_ranks = blocks.of_ranks();
    const Team node = topology.node();
    Place sums = plan.reserve(node.me == 0 ? of_ranks.size() : 0);
    reduce_in_team(plan, node, 0, in, sums, of_ranks.size(), element);
    if (node.me != 0) {
        plan.receive(node[0], output, of_ranks.size_of(topology.me()));
        return;
    }
    if (!topology.is_in_rank_order()) {
        const Place sorted = plan.reserve(of_ranks.size());
        for (const int rank : topology.by_node()) {
            plan.copy(sorted + blocks.sorted_start_of(rank), sums + of_ranks.start_of(rank),
                      of_ranks.size_of(rank));
        }
        sums = sorted;
    }
    reduce_scatter_blocks(plan, topology.column(), blocks.of_nodes(), sums, sums, element);
    for (const int rank : node.ranks.subspan(1)) {
        plan.send(rank, sums + blocks.sorted_start_of(rank), of_ranks.size_of(rank));
    }
    plan.copy(output, sums + blocks.sorted_start_of(node[0]), of_ranks.size_of(node[0]));
}

void reduce_scatter(Plan& plan, const Topology& topology, const Shape& shape,
                    const RankBlocks& blocks) {
    const Partition of_ranks = blocks.of_ranks();
    const std::size_t start = of_ranks.start_of(topology.me());
    Place in = shape.in_place ? output : input;
    if (shape.stages_input) {
        const Place staged = plan.reserve(of_ranks.size());
        plan.copy(staged, in, of_ranks.size());
        plan.join();
        in = staged;
    }
    if (topology.nodes() > 1) {
        reduce_scatter_across_nodes(plan, topology, blocks, in, shape.element);
        return;
    }
    // A pair writes no other block than its own, which can therefore be the output itself.
    const bool is_direct = topology.size() == 2 && !shape.in_place && !shape.stages_output;
    const Place work = is_direct ? output + -start : plan.reserve(of_ranks.size());
    reduce_scatter_blocks(plan, topology.node(), of_ranks, in, work, shape.element);
    plan.copy(output, work + start, of_ranks.size_of(topology.me()));
}

/// Each node's first rank gathers the node's blocks. Those ranks then swap theirs, and each
/// broadcasts the whole in its node.
void allgather_across_nodes(Plan& plan, const Topology& topology, const RankBlocks& blocks,
                            Place own, Place work) {
    const Partition of_ranks = blocks.of_ranks();
    const Team node = topology.node();
    if (node.me == 0) {
        plan.copy(work + blocks.sorted_start_of(node[0]), own, of_ranks.size_of(node[0]));
        for (const int rank : node.ranks.subspan(1)) {
            plan.receive(rank, work + blocks.sorted_start_of(rank), of_ranks.size_of(rank));
        }
        plan.join();
        allgather_blocks(plan, topology.column(), blocks.of_nodes(), work);
    } else {
        plan.send(node[0], own, of_ranks.size_of(topology.me()));
        plan.wait();
    }
    const Team neighbours = topology.neighbours();
    bcast_in_team(plan, neighbours, neighbours.index_of(node[0]), work, of_ranks.size());
}

/// The blocks travel side by side, node by node. If the output does not have them so, short ones
/// are gathered in scratch memory first. Long ones go straight to their places, in a message each.
/// No rank knows where another has its blocks, so then all must cut their messages alike.
void allgather(Plan& plan, const Topology& topology, const Shape& shape, const RankBlocks& blocks,
               bool may_list_blocks) {
    const Partition of_ranks = blocks.of_ranks();
    const int me = topology.me();
    const auto place_of = [&](int rank) {
        return shape.lists_blocks ? listed_block(rank) : output + of_ranks.start_of(rank);
    };
    const bool goes_by_blocks = (may_list_blocks || !topology.is_in_rank_order()) &&
                                of_ranks.size() >= long_block * topology.size();
    const bool needs_scratch =
        !goes_by_blocks && (shape.lists_blocks || !topology.is_in_rank_order());
    Place work = needs_scratch ? plan.reserve(of_ranks.size()) : output;
    work = goes_by_blocks ? Plan::spread : work;
    const Place own = shape.in_place || shape.shortfall > 0 ? place_of(me) : input;
    if (shape.shortfall > 0) {
        plan.copy(own, input, of_ranks.size_of(me) - shape.shortfall);
        plan.join();
    }
    if (topology.nodes() == 1 && topology.node().is_crowded) {
        allgather_directly(plan, topology.node(), of_ranks, work, own);
    } else if (topology.nodes() == 1) {
        allgather_blocks(plan, topology.node(), of_ranks, work, own);
    } else {
        allgather_across_nodes(plan, topology, blocks, own, work);
    }
    if (goes_by_blocks) {
        std::vector<Plan::Piece> pieces;
        for (const int rank : topology.by_node()) {
            pieces.push_back({blocks.sorted_start_of(rank) + of_ranks.size_of(rank),
                              of_ranks.size_of(rank), place_of(rank)});
        }
        plan.locate_spread(pieces);
    }
    for (int rank = 0; rank < topology.size() && needs_scratch; ++rank) {
        plan.copy(place_of(rank), work + blocks.sorted_start_of(rank), of_ranks.size_of(rank));
    }
}

/// Each block goes straight to its rank. Every rank starts with its neighbours, so that no rank is
/// sent to by all at once.
void alltoall(Plan& plan, const Topology& topology, const Shape& shape,
              std::span<const std::size_t> sizes) {
    const int ranks = topology.size();
    const int me = topology.me();
    const auto block = [&](Place buffer, int rank) {
        const int number = buffer == input ? rank : ranks + rank;
        const std::size_t size = shape.size - (buffer == input ? shape.shortfall : 0);
        return sizes.empty() ? std::pair(buffer + rank * size, size)
                             : std::pair(listed_block(number), sizes[number]);
    };
    for (int first = 1; first < ranks; first += peers_at_once) {
        const int end = std::min(first + peers_at_once, ranks);
        for (int distance = first; distance < end; ++distance) {
            const int to = (me + distance) % ranks;
            if (const auto [place, length] = block(input, to); length > 0) {
                plan.send(to, place, length);
            }
        }
        const std::size_t own_size =
            first == 1 ? std::min(block(input, me).second, block(output, me).second) : 0;
        plan.copy_meanwhile(block(output, me).first, block(input, me).first, own_size, [&] {
            for (int distance = first; distance < end; ++distance) {
                const int from = (me + ranks - distance) % ranks;
                if (const auto [place, length] = block(output, from); length > 0) {
                    plan.receive(from, place, length);
                }
            }
        });
        plan.wait();
    }
}

}  // namespace

void make_ballot(Plan& plan, const Topology& topology) {
    plan.clear();
    plan.sends_whole = true;
    const Place vote = plan.reserve(1);
    allreduce(plan, topology, vote, vote, 1, 1);
}

void make_plan(Plan& plan, const Topology& topology, const Shape& shape,
               std::span<const std::size_t> sizes) {
    plan.clear();
    plan.is_coarse = shape.is_coarse;

    plan.sends_whole = shape.kind == Kind::reduce ? shape.size > topology.node().pieces.fine
                                                  : shape.kind != Kind::bcast;
    if (shape.kind != Kind::barrier && shape.size == 0 && sizes.empty()) {
        return;
    }
    switch (shape.kind) {
        case Kind::barrier:
            return allreduce(plan, topology, scratch, scratch, 0, 1);
        case Kind::bcast:
            return bcast(plan, topology, shape.root, shape.size);
        case Kind::reduce:
            return in_segments(plan, topology, shape, [&](Place in, Place out, std::size_t size) {
                reduce(plan, topology, shape.root, in, out, size, shape.element);
            });
        case Kind::allreduce:
            return in_segments(plan, topology, shape, [&](Place in, Place out, std::size_t size) {
                allreduce(plan, topology, in, out, size, shape.element);
            });
        case Kind::reduce_scatter:
            return reduce_scatter(plan, topology, shape, {topology, shape.size, sizes});
        case Kind::allgather:
            return allgather(plan, topology, shape, {topology, shape.size, sizes}, !sizes.empty());
        case Kind::alltoall:
            return alltoall(plan, topology, shape, sizes);
    }
}

}  // namespace vrdma::coll
