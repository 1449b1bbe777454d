#include "ompi/mca/coll/vrdma/plans/reductions.hpp"

#include <numeric>

#include "ompi/mca/coll/vrdma/plans/blocks.hpp"
#include "ompi/mca/coll/vrdma/plans/trees.hpp"

namespace vrdma::coll {
namespace {

// Up to this size, a rank takes the data of up to seven others at one level of a tree. That saves
// more in crossings between cores than it loses by reducing them one after the other.
constexpr std::size_t longest_for_wide_tree = 512;
constexpr int wide_radix = 8;
// Up to this size, an allreduce saves more by having half of the rounds than it loses by sending
// all of the data in each. A pair sends the same amount either way.
constexpr std::size_t longest_doubled = std::size_t{4} << 10U;
constexpr std::size_t longest_doubled_by_pair = std::size_t{16} << 10U;
// More ranks than this would lose that gain in the memory of their node.
constexpr int most_for_doubling = 16;
// In a crowd of up to this many ranks, one round gains more than its further messages cost.
constexpr int most_in_one_round = 5;
// In a crowd of up to this many, a chain needs hardly more turns on the cores than doubling does.
constexpr int most_in_short_chain = 8;
// A long reduction goes in segments, which bounds its scratch memory. Within a node, a rank's share
// of one stays in its cache from the first round to the last.
constexpr std::size_t share_of_segment = std::size_t{256} << 10U;
constexpr std::size_t longest_segment = std::size_t{8} << 20U;
constexpr std::size_t longest_coarse_segment = std::size_t{16} << 20U;
// The GPUs of a node all reach each other at once, so up to this many swap their blocks directly.
constexpr int most_gpus = 16;
constexpr std::size_t longest_segment_among_gpus = std::size_t{64} << 20U;

bool is_among_gpus(const Topology& topology, const Shape& shape) {
    return shape.is_coarse && shape.kind == Kind::allreduce && topology.is_one_node() &&
           topology.size() <= most_gpus;
}

/// Data for GPUs is cut at multiples of this, so that the kernel can take its widest loads.
std::size_t grain_of(const Shape& shape) {
    return std::lcm(shape.element, Plan::alignment);
}

bool is_doubled(const Plan& plan, int ranks, std::size_t size) {
    // In doubling each rank works out the result, and a GPU's NaN need not have a CPU's bits.
    return !plan.is_coarse && size <= (ranks == 2 ? longest_doubled_by_pair : longest_doubled);
}

int radix_for(const Topology& topology, std::size_t size) {
    if (topology.is_crowded() && size <= longest_doubled) {
        return Topology::most_in_crowd;
    }
    return size <= longest_for_wide_tree ? wide_radix : 2;
}

/// Leaves the result with the last rank. Only that rank uses `out`.
void reduce_in_order(Plan& plan, const Topology& topology, Place in, Place out, std::size_t size,
                     std::size_t element) {
    Team team = topology.everyone();
    team.root = team.size() - 1;
    Branch branch;
    branch.add_tree(team, 2);
    reduce_up(plan, branch, in, out, size, plan.piece(team.piece(), element));
}

/// Leaves the result with the leader that `root` implies, which alone uses `out`.
void reduce_in_node(Plan& plan, const Topology& topology, int root, Place in, Place out,
                    std::size_t size, std::size_t element) {
    const Team node = topology.neighbours(root);
    if (pays_to_cut(node, size)) {
        reduce_in_blocks(plan, interleave(node, node.size()), in, out, size, element);
    } else {
        Branch branch;
        branch.add_trees(topology.levels(root), radix_for(topology, size));
        reduce_up(plan, branch, in, out, size, plan.piece(node.piece(), element));
    }
}

void reduce(Plan& plan, const Topology& topology, const Shape& shape, Place in, Place out,
            std::size_t size) {
    const Plan::Scope scope(plan);
    const int me = topology.me();
    const int last = topology.size() - 1;
    plan.sends_whole = false;
    if (shape.keeps_order) {
        const Place sum = me == last && me != shape.root ? plan.reserve(size) : out;
        reduce_in_order(plan, topology, in, sum, size, shape.element);
        if (shape.root != last && (me == last || me == shape.root)) {
            me == last ? plan.send(shape.root, sum, size) : plan.receive(last, out, size);
            plan.wait();
        }
        return;
    }
    const Team leaders = topology.leaders(shape.root);
    const bool leads = leaders[leaders.me] == me;
    if (topology.node().size() > 1) {
        const Place of_node = leads && me != shape.root ? plan.reserve(size) : out;
        reduce_in_node(plan, topology, shape.root, in, of_node, size, shape.element);
        in = of_node;
    }
    if (leads && pays_to_cut(leaders, size)) {
        reduce_in_blocks(plan, leaders, in, out, size, shape.element);
    } else if (leads) {
        Branch branch;
        branch.add_tree(leaders, size <= longest_for_wide_tree ? 4 : 2);
        reduce_up(plan, branch, in, out, size, plan.piece(leaders.piece(), shape.element));
    }
}

void allreduce_in_team(Plan& plan, const Team& team, Place in, Place out, std::size_t size,
                       std::size_t element) {
    if (is_doubled(plan, team.size(), size)) {
        allreduce_by_doubling(plan, team, in, out, size);
    } else {
        const Partition blocks(size, element, team.size());
        reduce_scatter_blocks(plan, team, blocks, in, out, element);
        allgather_blocks(plan, team, blocks, out);
    }
}

/// The data goes up a tree that follows the caches, and down again. The ranks at the top swap their
/// results, which saves a crossing: those are the nodes' leaders, or a few ranks of the one node.
void allreduce_by_tree(Plan& plan, const Topology& topology, Place in, Place out,
                       std::size_t size) {
    std::vector<Team> levels = topology.levels(0);
    std::optional<Team> top;
    if (topology.is_one_node() && levels.size() == topology.depth() && levels.back().size() <= 4) {
        top = std::move(levels.back());
        levels.pop_back();
    }
    Branch branch;
    branch.add_trees(levels, radix_for(topology, size));
    if (!topology.is_one_node() && branch.is_root()) {
        top = topology.leaders(0);
    }
    reduce_up(plan, branch, in, out, size, size);
    if (top) {
        allreduce_by_doubling(plan, *top, out, out, size);
    }
    Branch down;
    down.add_trees(levels, Topology::most_in_crowd);
    bcast_down(plan, down, out, size, size);
}

void scan(Plan& plan, const Topology& topology, const Shape& shape, Place in, Place out,
          std::size_t size) {
    const int me = topology.me();
    const bool is_exclusive = shape.kind == Kind::exscan;
    plan.sends_whole = false;
    const std::size_t piece = plan.piece(Team().piece(), shape.element);
    // A chain does the least work in all, which is what counts on shared cores.
    if (topology.is_one_node() && topology.is_crowded()
            ? shape.size > longest_doubled || topology.size() <= most_in_short_chain
            : piece * topology.size() <= 2 * shape.size) {
        const Scan chain{0, me, topology.size()};
        is_exclusive ? chain.by_exclusive_chain(plan, in, out, size, piece)
                     : chain.by_chain(plan, in, out, size, piece);
        return;
    }
    if (is_exclusive) {  // which is an inclusive scan of the data of the rank before
        const Plan::Scope scope(plan);
        const bool sends = me + 1 < topology.size();
        const Place room = sends && in == out && me > 0 ? plan.reserve(size) : out;
        if (sends) {
            plan.send(me + 1, in, size);
        }
        if (me > 0) {
            plan.receive(me - 1, room, size);
        }
        plan.wait();
        plan.copy(out, room, size);
        in = out;
    }
    const Scan ranks{is_exclusive ? 1 : 0, me, topology.size()};
    if (me >= ranks.first) {
        ranks.by_doubling(plan, in, out, size);
    }
}

std::size_t segment_of(const Topology& topology, const Shape& shape) {
    if (shape.is_coarse) {  // they are even, as a short one would go through the host
        const std::size_t count =
            (shape.size - 1) / (is_among_gpus(topology, shape) ? longest_segment_among_gpus
                                                               : longest_coarse_segment) +
            1;
        return Partition(shape.size, grain_of(shape), static_cast<int>(count)).size_of(0);
    }
    const std::size_t most = topology.is_one_node()
                                 ? std::min(share_of_segment * topology.size(), longest_segment)
                                 : longest_segment;
    return std::min(shape.size, std::max<std::size_t>(most / shape.element, 1) * shape.element);
}

/// Each node's first rank gets the node's reduction of all blocks. Those ranks then share out the
/// nodes' blocks, and each hands its node's to their owners.
void reduce_scatter_across_nodes(Plan& plan, const Topology& topology, const RankBlocks& blocks,
                                 Place in, std::size_t element) {
    const Partition of_ranks = blocks.of_ranks();
    const Team node = topology.node();
    Place sums = plan.reserve(node.me == 0 ? of_ranks.size() : 0);
    reduce_in_node(plan, topology, 0, in, sums, of_ranks.size(), element);
    if (node.me != 0) {
        plan.receive(node[0], output, of_ranks.size_of(topology.me()));
        return;
    }
    if (!topology.nodes().is_in_rank_order()) {
        const Place sorted = plan.reserve(of_ranks.size());
        for (const int rank : topology.nodes().all()) {
            plan.copy(sorted + blocks.sorted_start_of(rank), sums + of_ranks.start_of(rank),
                      of_ranks.size_of(rank));
        }
        sums = sorted;
    }
    reduce_scatter_blocks(plan, topology.column(), blocks.of_nodes(), sums, sums, element);
    for (const int rank : std::span(node.ranks).subspan(1)) {
        plan.send(rank, sums + blocks.sorted_start_of(rank), of_ranks.size_of(rank));
    }
    plan.copy(output, sums + blocks.sorted_start_of(node[0]), of_ranks.size_of(node[0]));
}

void reduce_scatter_in_order(Plan& plan, const Topology& topology, const Partition& blocks,
                             Place in, std::size_t element) {
    const int last = topology.size() - 1;
    const Place sums = plan.reserve(topology.me() == last ? blocks.size() : 0);
    reduce_in_order(plan, topology, in, sums, blocks.size(), element);
    if (topology.me() != last) {
        plan.receive(last, output, blocks.size_of(topology.me()));
        return;
    }
    for (int rank = 0; rank < last; ++rank) {
        plan.send(rank, sums + blocks.start_of(rank), blocks.size_of(rank));
    }
    plan.copy(output, sums + blocks.start_of(last), blocks.size_of(last));
}

}  // namespace

/// Long data is shared out among as many ranks as the smallest node has. Each then reduces its
/// share with the ranks that have the same one elsewhere, so that the rails of all of them are at
/// work.
void allreduce(Plan& plan, const Topology& topology, const Shape& shape, Place in, Place out,
               std::size_t size) {
    if (topology.size() == 1) {
        plan.copy(out, in, size);
        return;
    }
    const bool is_short = is_doubled(plan, topology.size(), size);
    const bool is_one_team = topology.is_one_node() &&
                             (size <= longest_for_wide_tree ? topology.depth() == 1
                                                            : topology.size() <= most_for_doubling);
    if (is_short && topology.is_crowded() && topology.is_one_node() &&
        topology.size() <= most_in_one_round) {
        allreduce_directly(plan, topology.everyone(), in, out, size);
    } else if (shape.keeps_order || (is_short && is_one_team && !topology.is_crowded())) {
        allreduce_by_doubling(
            plan, shape.keeps_order ? topology.everyone() : topology.neighbours(0), in, out, size);
    } else if (is_among_gpus(topology, shape)) {
        const Partition blocks(size, grain_of(shape), topology.size());
        reduce_scatter_directly(plan, topology.node(), blocks, in, out);
        allgather_directly(plan, topology.node(), blocks, out,
                           out + blocks.start_of(topology.me()));
    } else if (is_short) {
        allreduce_by_tree(plan, topology, in, out, size);
    } else {
        const int owners = topology.nodes().smallest();
        const Team node =
            interleave(topology.is_one_node() ? topology.neighbours(0) : topology.node(), owners);
        const Partition shares(size, shape.element, owners);
        if (node.size() > 1) {
            reduce_scatter_blocks(plan, node, shares, in, out, shape.element);
        }
        if (const std::size_t start = shares.start_of(node.me);
            !topology.is_one_node() && shares.size_of(node.me) > 0) {
            allreduce_in_team(plan, topology.column(), (node.size() > 1 ? out : in) + start,
                              out + start, shares.size_of(node.me), shape.element);
        }
        allgather_blocks(plan, node, shares, out);
    }
}

/// If an operand is staged, the next segment is copied to the host and the last copied back while
/// the ranks work on this one.
void reduce_in_segments(Plan& plan, const Topology& topology, const Shape& shape) {
    const auto work = shape.kind == Kind::reduce      ? reduce
                      : shape.kind == Kind::allreduce ? allreduce
                                                      : scan;
    const Place source = shape.in_place ? output : input;
    const bool stages_input = shape.storage_of(source.operand) != Storage::plain;
    const bool stages_output = shape.storage_of(output.operand) != Storage::plain &&
                               (shape.kind != Kind::exscan || topology.me() > 0);
    const std::size_t segment = segment_of(topology, shape);
    const auto two_buffers = [&](bool is_needed) {
        const Place first = plan.reserve(is_needed ? segment : 0);
        return std::array{first, plan.reserve(is_needed && segment < shape.size ? segment : 0)};
    };
    const auto ins = two_buffers(stages_input);
    const auto outs = two_buffers(stages_output);
    const auto size_at = [&](std::size_t start) { return std::min(segment, shape.size - start); };
    const auto in_at = [&](std::size_t start) {
        return stages_input ? ins.at(start / segment % 2) : source + start;
    };
    const auto out_at = [&](std::size_t start) {
        return stages_output ? outs.at(start / segment % 2) : output + start;
    };

    plan.copy(in_at(0), source, segment);
    for (std::size_t start = 0; start < shape.size; start += segment) {
        const std::size_t next = start + segment;
        if (stages_input || stages_output) {
            plan.join();
        }
        if (start > 0) {
            plan.copy(output + (start - segment), out_at(start - segment), segment);
        }
        if (next < shape.size) {
            plan.copy(in_at(next), source + next, size_at(next));
        }
        work(plan, topology, shape, in_at(start), out_at(start), size_at(start));
        if (next >= shape.size) {
            plan.copy(output + start, out_at(start), size_at(start));
        }
    }
}

void reduce_scatter(Plan& plan, const Topology& topology, const Shape& shape,
                    std::span<const std::size_t> sizes) {
    const RankBlocks blocks(topology.nodes(), shape.size, sizes);
    const Partition of_ranks = blocks.of_ranks();
    const Place in = shape.in_place ? output : input;
    if (shape.keeps_order) {
        reduce_scatter_in_order(plan, topology, of_ranks, in, shape.element);
    } else if (!topology.is_one_node()) {
        reduce_scatter_across_nodes(plan, topology, blocks, in, shape.element);
    } else {
        // A pair writes no other block than its own, which can therefore be the output itself.
        const std::size_t start = of_ranks.start_of(topology.me());
        const Place work = topology.size() == 2 && !shape.in_place ? output + -start
                                                                   : plan.reserve(of_ranks.size());
        reduce_scatter_blocks(plan, topology.node(), of_ranks, in, work, shape.element);
        plan.copy(output, work + start, of_ranks.size_of(topology.me()));
    }
}

}  // namespace vrdma::coll
