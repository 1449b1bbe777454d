#include "ompi/mca/coll/vrdma/plans/blocks.hpp"

#include <array>
#include <bit>

#include "ompi/mca/coll/vrdma/plans/trees.hpp"

namespace vrdma::coll {
namespace {

// From this size for each rank on, blocks gain more by sharing the work than their messages cost.
constexpr std::size_t shortest_block = std::size_t{16} << 10U;

struct Range {
    std::size_t start = 0;
    std::size_t size = 0;

    /// Up to `most` bytes from `offset` on. It may be empty.
    [[nodiscard]] Range part(std::size_t offset, std::size_t most) const noexcept {
        return {start + offset, std::min(most, size - std::min(size, offset))};
    }
};

/// This rank's blocks from `first` up to `end`. They are two ranges if they wrap round the team.
std::array<Range, 2> ranges_of(const Team& team, const Partition& blocks, int first, int end) {
    const int from = team.wrap(team.me + first);
    const int to = from + end - first;
    const std::size_t start = blocks.start_of(from);
    return {Range{start, blocks.start_of(std::min(to, team.size())) - start},
            Range{0, blocks.start_of(std::max(to - team.size(), 0))}};
}

/// How many blocks a rank still works on after so many rounds of a reduce-scatter.
int blocks_after(const Team& team, int rounds) {
    return ((team.size() - 1) >> rounds) + 1;
}

int rounds_of(const Team& team) {
    return static_cast<int>(std::bit_width(team.ranks.size() - 1));
}

/// One round of a reduce-scatter. `mine` has the partial results so far.
void pass_on_and_reduce(Plan& plan, const Team& team, const Partition& blocks, int round,
                        Place mine, Place work, std::size_t piece) {
    const int held = blocks_after(team, round);
    const int distance = blocks_after(team, round + 1);
    const auto given = ranges_of(team, blocks, distance, held);
    const auto taken = ranges_of(team, blocks, 0, held - distance);
    const Plan::Scope scope(plan);
    const auto spare_for = [&](const Range& range) {
        return plan.reserve(mine == work ? std::min(piece, range.size) : 0);
    };
    const std::array spares{spare_for(taken[0]), spare_for(taken[1])};
    const std::size_t longest =
        std::max({given[0].size, given[1].size, taken[0].size, taken[1].size});
    for (std::size_t done = 0; done < longest; done += piece) {
        const auto for_each_piece = [&](const std::array<Range, 2>& ranges, auto take) {
            for (std::size_t i = 0; i < ranges.size(); ++i) {
                if (const Range part = ranges.at(i).part(done, piece); part.size > 0) {
                    take(part, spares.at(i));
                }
            }
        };
        for_each_piece(given, [&](Range part, Place /*spare*/) {
            plan.send(team[team.me + distance], mine + part.start, part.size);
        });
        for_each_piece(taken, [&](Range part, Place spare) {
            plan.receive(team[team.me - distance], mine == work ? spare : work + part.start,
                         part.size);
        });
        plan.wait();
        for_each_piece(taken, [&](Range part, Place spare) {
            plan.reduce(work + part.start, mine == work ? spare : mine + part.start, part.size);
        });
    }
    // Of an odd number of blocks, the middle one is neither given nor added to.
    for (const Range& range : ranges_of(team, blocks, held - distance, distance)) {
        plan.copy(work + range.start, mine + range.start, range.size);
    }
}

bool pays_to_cut(const Team& team, std::size_t size) {
    return team.size() > 2 && size >= shortest_block * team.size();
}

}  // namespace

void reduce_scatter_blocks(Plan& plan, const Team& team, const Partition& blocks, Place in,
                           Place work, std::size_t element) {
    if (team.size() == 1) {
        plan.copy(work, in, blocks.size());
    }
    for (int round = 0; round < rounds_of(team); ++round) {
        pass_on_and_reduce(plan, team, blocks, round, round == 0 ? in : work, work,
                           plan.piece(team.pieces.usual, element));
    }
}

void allgather_blocks(Plan& plan, const Team& team, const Partition& blocks, Place data,
                      std::optional<Place> own, int full) {
    for (int round = rounds_of(team) - 1; round >= 0; --round) {
        const int held = blocks_after(team, round);
        const int distance = blocks_after(team, round + 1);
        const bool takes_own = own && distance == 1;
        for (const Range& range : ranges_of(team, blocks, 0, held - distance)) {
            if (range.size > 0 && team.wrap(team.me - distance) != full) {
                plan.send(team[team.me - distance], takes_own ? *own : data + range.start,
                          range.size);
            }
        }
        const std::size_t own_size = takes_own ? blocks.size_of(team.me) : 0;
        plan.copy_meanwhile(data + blocks.start_of(team.me), own.value_or(data), own_size, [&] {
            for (const Range& range : ranges_of(team, blocks, distance, held)) {
                if (range.size > 0 && team.me != full) {
                    plan.receive(team[team.me + distance], data + range.start, range.size);
                }
            }
        });
        takes_own ? plan.join() : plan.wait();
    }
}

void bcast_in_team(Plan& plan, const Team& team, int root, Place data, std::size_t size) {
    // A tree of up to three levels copies no more in all, and has far fewer steps to wait for.
    const bool is_shallow = team.size() <= 8 && size <= std::size_t{1} << 20U;
    if (is_shallow || !pays_to_cut(team, size)) {
        bcast_by_tree(plan, team, root, data, size);
        return;
    }
    const Partition blocks(size, 1, team.size());
    for (int index = 0; index < team.size(); ++index) {
        if (index != root && team.me == root) {
            plan.send(team[index], data + blocks.start_of(index), blocks.size_of(index));
        } else if (index != root && team.me == index) {
            plan.receive(team[root], data + blocks.start_of(index), blocks.size_of(index));
            plan.wait();
        }
    }
    allgather_blocks(plan, team, blocks, data, std::nullopt, root);
}

void reduce_in_team(Plan& plan, const Team& team, int root, Place in, Place out, std::size_t size,
                    std::size_t element) {
    if (!pays_to_cut(team, size)) {
        reduce_by_tree(plan, team, root, in, out, size, element);
        return;
    }
    const Plan::Scope scope(plan);
    const Partition blocks(size, element, team.size());
    const Place work = team.me == root ? out : plan.reserve(size);
    reduce_scatter_blocks(plan, team, blocks, in, work, element);
    for (int index = 0; index < team.size(); ++index) {
        if (index != root && team.me == root) {
            plan.receive(team[index], work + blocks.start_of(index), blocks.size_of(index));
        } else if (index != root && team.me == index) {
            plan.send(team[root], work + blocks.start_of(index), blocks.size_of(index));
        }
    }
    plan.wait();
}

}  // namespace vrdma::coll
