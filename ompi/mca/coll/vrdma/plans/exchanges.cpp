#include "ompi/mca/coll/vrdma/plans/exchanges.hpp"

#include <utility>

namespace vrdma::coll {
namespace {

// A rank starts its messages with this many peers at a time, and then waits for the batch before.
constexpr int peers_at_once = 32;
// Blocks up to these sizes go by way of another rank. That copies them twice more, and saves most
// of the messages.
constexpr std::size_t longest_forwarded = 32;
constexpr std::size_t longest_forwarded_between_nodes = 128;
constexpr std::size_t longest_forwarded_to_root = 1024;
// An alltoall in place swaps its blocks in pieces, which bounds its scratch memory.
constexpr std::size_t swapped_piece = std::size_t{128} << 10U;

struct Block {
    Place place;
    std::size_t size;
};

/// Both ends of a message know its size, so an empty one need not go.
void send_block(Plan& plan, int to, Block block) {
    if (block.size > 0) {
        plan.send(to, block.place, block.size);
    }
}

void receive_block(Plan& plan, int from, Block block) {
    if (block.size > 0) {
        plan.receive(from, block.place, block.size);
    }
}

bool is_forwarded(const Topology& topology, const Shape& shape) {
    const bool has_full_nodes =
        !topology.is_one_node() && 2 * topology.nodes().count() <= topology.size();
    return !shape.is_uneven &&
           (has_full_nodes ? shape.size <= longest_forwarded_between_nodes
                           : shape.size <= longest_forwarded && topology.size() > peers_at_once);
}

/// Calls `send(distance)` and `receive(distance)` for each distance from 1 up to `end`, and makes
/// one copy meanwhile. Every rank starts with its neighbours, so none is sent to by all at once.
template <typename Send, typename Receive>
void at_each_distance(Plan& plan, int end, Send send, Receive receive, Block to, Block from) {
    std::size_t own_size = std::min(to.size, from.size);
    for (int first = 1; first < end; first += peers_at_once) {
        const int last = std::min(first + peers_at_once, end);
        const std::size_t before = plan.mark();
        for (int distance = first; distance < last; ++distance) {
            send(distance);
        }
        plan.copy_meanwhile(to.place, from.place, std::exchange(own_size, 0), [&] {
            for (int distance = first; distance < last; ++distance) {
                receive(distance);
            }
        });
        if (first > 1) {
            plan.wait(before);
        }
    }
    plan.copy(to.place, from.place, own_size);
    plan.wait();
}

/// An alltoall among those ranks, whose blocks `sent(index)` and `received(index)` give.
template <typename Sent, typename Received>
void swap_blocks(Plan& plan, const Team& team, Sent sent, Received received) {
    at_each_distance(
        plan, team.size(),
        [&](int distance) {
            send_block(plan, team[team.me + distance], sent(team.wrap(team.me + distance)));
        },
        [&](int distance) {
            receive_block(plan, team[team.me - distance], received(team.wrap(team.me - distance)));
        },
        received(team.me), sent(team.me));
}

/// With how many peers an alltoall in place swaps at a time, and in pieces of what size.
///
/// Ranks that share cores also share a cache, which the scratch memory and the pools of more than a
/// few would overflow. So they take two peers, and pieces that are long enough to be read with one
/// copy. All must agree on that, and a rank knows only whether its own node is crowded.
std::pair<int, std::size_t> batch_for(const Topology& topology, const Shape& shape) {
    const bool saves_cache = topology.is_one_node() && topology.is_crowded() &&
                             topology.size() > 4 && !shape.is_uneven && shape.size > swapped_piece;
    return saves_cache ? std::pair(2, 2 * swapped_piece) : std::pair(peers_at_once, swapped_piece);
}

/// In each round, the ranks whose numbers add up to the round's swap their blocks.
void alltoall_in_place(Plan& plan, const Topology& topology, const Shape& shape,
                       std::span<const std::size_t> sizes) {
    const int ranks = topology.size();
    const auto [at_once, piece_size] = batch_for(topology, shape);
    for (int first = 0; first < ranks; first += at_once) {
        for (std::size_t done = 0;; done += piece_size) {
            const Plan::Scope scope(plan);
            plan.join();  // the copies of the last pieces may still be reading the scratch memory
            std::vector<std::pair<int, Block>> pieces;
            for (int round = first; round < std::min(first + at_once, ranks); ++round) {
                const int peer = (round + ranks - topology.me()) % ranks;
                const Block block = sizes.empty() ? Block{output + peer * shape.size, shape.size}
                                                  : Block{listed_block(peer), sizes[peer]};
                if (peer != topology.me() && done < block.size) {
                    pieces.emplace_back(
                        peer, Block{block.place + done, std::min(piece_size, block.size - done)});
                    send_block(plan, peer, pieces.back().second);
                }
            }
            if (pieces.empty()) {
                break;
            }
            std::vector<Place> spares;
            for (const auto& [peer, piece] : pieces) {
                plan.receive(peer, spares.emplace_back(plan.reserve(piece.size)), piece.size);
            }
            plan.wait();
            for (std::size_t i = 0; i < pieces.size(); ++i) {
                plan.copy(pieces[i].second.place, spares[i], pieces[i].second.size);
            }
        }
    }
}

/// Copies the blocks from where they lie cluster by cluster to the order of the ranks, or back.
void unsort(Plan& plan, const Groups& clusters, Place sorted, Place buffer, std::size_t size,
            bool is_back) {
    for (const int rank : clusters.all()) {
        const Place place = buffer + rank * size;
        plan.copy_row(is_back ? sorted : place, is_back ? place : sorted, size);
        sorted = sorted + size;
    }
}

/// Each rank forwards its cluster's blocks for a few ranks: in each cluster, those whose index is
/// its own, counted round its cluster. So a rank exchanges messages with the rest of its cluster,
/// and then with about one rank of each other.
void alltoall_by_clusters(Plan& plan, const Groups& clusters, int me, const Shape& shape) {
    const int home = clusters.group_of(me);
    const std::span<const int> members = clusters.members(home);
    const Team team{{members.begin(), members.end()}, clusters.index_of(me)};
    const std::size_t size = shape.size;
    const std::size_t width = members.size();
    const auto cluster_at = [&](int distance) {
        return (home + clusters.count() + distance) % clusters.count();
    };
    const auto for_each_target = [&](std::size_t forwarder, int cluster, auto visit) {
        const std::span<const int> ranks = clusters.members(cluster);
        for (std::size_t index = forwarder; index < ranks.size(); index += width) {
            visit(ranks[index]);
        }
    };

    const std::size_t total = clusters.all().size() * size;
    const Place packed = plan.reserve(total);
    const std::size_t given = size - shape.shortfall;
    std::vector<std::size_t> bounds{0};
    for (std::size_t forwarder = 0; forwarder < width; ++forwarder) {
        std::size_t end = bounds.back();
        for (int distance = 0; distance < clusters.count(); ++distance) {
            for_each_target(forwarder, cluster_at(distance), [&](int target) {
                plan.copy_row(packed + std::exchange(end, end + size),
                              (shape.in_place ? output : input) + target * given, given);
            });
        }
        bounds.push_back(end);
    }
    const std::size_t share = bounds[team.me + 1] - bounds[team.me];
    const Place by_source = plan.reserve(width * share);
    swap_blocks(
        plan, team,
        [&](int index) {
            return Block{packed + bounds[index], bounds[index + 1] - bounds[index]};
        },
        [&](int index) {
            return Block{by_source + index * share, share};
        });

    Place by_target = width * share <= total ? packed : plan.reserve(width * share);
    for (std::size_t source = 0; source < width; ++source) {
        for (std::size_t offset = 0; offset < share; offset += size) {
            plan.copy_row(by_target + (offset * width + source * size),
                          by_source + (source * share + offset), size);
        }
    }
    const Place sorted = clusters.is_in_rank_order() ? output : plan.reserve(total);
    const auto from = [&](int cluster) {
        return Block{sorted + clusters.start_of(cluster) * size,
                     clusters.members(cluster).size() * size};
    };
    const auto next_block = [&] {
        return Block{std::exchange(by_target, by_target + width * size), width * size};
    };
    const Block own = next_block();
    at_each_distance(
        plan, clusters.count(),
        [&](int distance) {
            for_each_target(team.me, cluster_at(distance),
                            [&](int target) { send_block(plan, target, next_block()); });
        },
        [&](int distance) {
            const std::span<const int> ranks = clusters.members(cluster_at(-distance));
            receive_block(plan, ranks[team.me % ranks.size()], from(cluster_at(-distance)));
        },
        from(home), own);
    if (sorted != output) {
        unsort(plan, clusters, sorted, output, size, false);
    }
}

/// A gather, or the same backward, which is a scatter.
class Collection {
  public:
    Collection(Plan& plan, const Topology& topology, const Shape& shape)
        : plan_(plan), shape_(shape), me_(topology.me()), ranks_(topology.size()) {}

    void directly(std::span<const std::size_t> sizes) const {
        if (me_ != shape_.root) {
            upward(shape_.root, own_);
            return;
        }
        const auto block_of = [&](int rank) {
            return sizes.empty() ? Block{all_ + rank * shape_.size, shape_.size}
                                 : Block{listed_block(rank), sizes[rank]};
        };
        with_members(
            ranks_, [&](int distance) { return (me_ + distance) % ranks_; }, block_of,
            block_of(me_));
    }

    /// The first rank of each other cluster speaks for it, and the root for its own.
    void by_clusters(const Groups& clusters) const {
        const std::size_t size = shape_.size;
        const int home = clusters.group_of(me_);
        const std::span<const int> members = clusters.members(home);
        const int leader = home == clusters.group_of(shape_.root) ? shape_.root : members.front();
        if (me_ != leader) {
            upward(leader, own_);
            return;
        }
        const bool is_root = me_ == shape_.root;
        const bool is_sorted = is_root && clusters.is_in_rank_order();
        const Place sorted =
            is_sorted ? all_ : plan_.reserve((is_root ? ranks_ : members.size()) * size);
        const Block ours{sorted + (is_root ? clusters.start_of(home) * size : 0),
                         members.size() * size};
        if (is_root && !is_sorted && (!gathers_ || shape_.in_place)) {
            unsort(plan_, clusters, sorted, all_, size, true);
        } else if (!is_root && !gathers_) {
            upward(shape_.root, ours);
        }
        std::vector<int> peers{me_};
        std::ranges::copy_if(members, std::back_inserter(peers),
                             [&](int rank) { return rank != me_; });
        for (int cluster = 0; cluster < clusters.count() && is_root; ++cluster) {
            if (cluster != home) {
                peers.push_back(clusters.members(cluster).front());
            }
        }
        const auto block_of = [&](int rank) {
            const int cluster = clusters.group_of(rank);
            return cluster == home ? Block{ours.place + clusters.index_of(rank) * size, size}
                                   : Block{sorted + clusters.start_of(cluster) * size,
                                           clusters.members(cluster).size() * size};
        };
        with_members(
            static_cast<int>(peers.size()), [&](int index) { return peers[index]; }, block_of,
            block_of(me_));
        if (gathers_ && !is_sorted) {
            plan_.join();
            is_root ? unsort(plan_, clusters, sorted, all_, size, false)
                    : upward(shape_.root, ours);
        }
    }

  private:
    /// The message between this rank and the one that speaks for it.
    void upward(int rank, Block block) const {
        (gathers_ ? send_block : receive_block)(plan_, rank, block);
        plan_.wait();
    }

    /// The messages between this rank and those that it speaks for, which are `rank_at(1)` and on.
    template <typename RankAt, typename BlockOf>
    void with_members(int end, RankAt rank_at, BlockOf block_of, Block slot) const {
        const auto move = [&](bool is_send) {
            return [&, is_send](int index) {
                if (is_send != gathers_) {
                    (is_send ? send_block : receive_block)(plan_, rank_at(index),
                                                           block_of(rank_at(index)));
                }
            };
        };
        slot.size = shape_.in_place ? 0 : slot.size - shape_.shortfall;
        const Block own{own_.place, slot.size};
        at_each_distance(plan_, end, move(true), move(false), gathers_ ? slot : own,
                         gathers_ ? own : slot);
    }

    Plan& plan_;
    const Shape& shape_;
    const int me_;
    const int ranks_;
    const bool gathers_ = shape_.kind == Kind::gather;
    const Place all_ = gathers_ ? output : input;
    const Block own_{gathers_ ? input : output, shape_.size};
};

}  // namespace

void alltoall(Plan& plan, const Topology& topology, const Shape& shape,
              std::span<const std::size_t> sizes) {
    if (is_forwarded(topology, shape)) {
        alltoall_by_clusters(plan, *topology.clusters(), topology.me(), shape);
    } else if (shape.in_place) {
        alltoall_in_place(plan, topology, shape, sizes);
    } else {
        const std::size_t given = shape.size - shape.shortfall;
        const int ranks = topology.size();
        swap_blocks(
            plan, topology.everyone(),
            [&](int rank) {
                return sizes.empty() ? Block{input + rank * given, given}
                                     : Block{listed_block(rank), sizes[rank]};
            },
            [&](int rank) {
                return sizes.empty() ? Block{output + rank * shape.size, shape.size}
                                     : Block{listed_block(ranks + rank), sizes[ranks + rank]};
            });
    }
}

void gather_or_scatter(Plan& plan, const Topology& topology, const Shape& shape,
                       std::span<const std::size_t> sizes) {
    plan.sends_whole = false;
    const Collection collection(plan, topology, shape);
    if (!shape.is_uneven && shape.size <= longest_forwarded_to_root &&
        topology.size() > peers_at_once) {
        collection.by_clusters(*topology.clusters());
    } else {
        collection.directly(sizes);
    }
}

void exchange_with_neighbours(Plan& plan, int me, const Shape& shape, const Lists& lists) {
    std::vector<int> readers;
    std::vector<Block> to_self;
    for (std::size_t i = 0; i < lists.first_source; ++i) {
        const Block block =
            shape.size > 0 ? Block{input, shape.size} : Block{listed_block(i), lists.sizes[i]};
        if (const int peer = lists.peers[i]; peer == me) {
            to_self.push_back(block);
        } else {
            shape.size > 0 ? readers.push_back(peer) : send_block(plan, peer, block);
        }
    }
    plan.send(readers, input, shape.size);
    auto own = to_self.begin();
    for (std::size_t i = lists.first_source; i < lists.peers.size(); ++i) {
        const Block block{listed_block(i), lists.sizes[i]};
        if (const int peer = lists.peers[i]; peer == me && own != to_self.end()) {
            plan.copy(block.place, own->place, std::min(block.size, own->size));
            ++own;
        } else if (peer != me) {
            receive_block(plan, peer, block);
        }
    }
}

}  // namespace vrdma::coll
