// How the ranks of a communicator are spread over nodes, and the teams that follow from that.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

namespace vrdma::coll {

/// Ranks that take part in one pattern. They know each other by their index in it.
struct Team {
    std::span<const int> ranks;
    int me;
    /// Long data is reduced in pieces. Up a tree, data of no more than one such piece goes in fine
    /// ones, so that each is reduced while the next is sent.
    struct Pieces {
        std::size_t usual;
        std::size_t fine;
    } pieces;
    /// Its ranks take turns on their cores, so each round of a pattern waits for the scheduler. The
    /// patterns with the fewest rounds are then the fastest.
    bool is_crowded = false;
    /// This rank takes the place of the one at that index.
    int substitute_index = -1;
    int substitute = 0;

    [[nodiscard]] int size() const noexcept { return static_cast<int>(ranks.size()); }
    /// The rank at an index, which counts round the team in either direction.
    [[nodiscard]] int operator[](int index) const noexcept {
        index = wrap(index);
        return index == substitute_index ? substitute : ranks[index];
    }
    [[nodiscard]] int wrap(int index) const noexcept {
        return index + (index < 0 ? size() : 0) - (index >= size() ? size() : 0);
    }
    [[nodiscard]] int index_of(int rank) const noexcept;
};

class Topology {
  public:
    /// Where a rank runs. Equal numbers stand for one node, or for one cache of this rank's node.
    struct Site {
        std::uint32_t node;
        std::uint64_t cache;
        bool shares_cores = false;
    };

    /// A node with more ranks than this never counts as crowded, as the patterns for that case have
    /// a rank talk to all others.
    static constexpr int most_in_crowd = 16;

    Topology(std::span<const Site> sites, int me);

    [[nodiscard]] int size() const noexcept { return static_cast<int>(node_of_.size()); }
    [[nodiscard]] int me() const noexcept { return me_; }
    /// A number that no other topology of this process has had. It is never 0.
    [[nodiscard]] std::uint64_t serial() const noexcept { return serial_; }
    [[nodiscard]] int nodes() const noexcept { return static_cast<int>(leaders_.size()); }
    /// Nodes are numbered in the order of their first ranks.
    [[nodiscard]] int node_of(int rank) const noexcept { return node_of_[rank]; }
    [[nodiscard]] int smallest_node() const noexcept { return smallest_node_; }

    /// All ranks, node by node.
    [[nodiscard]] std::span<const int> by_node() const noexcept { return by_node_; }
    /// Where a node's ranks start in that list.
    [[nodiscard]] int start_of(int node) const noexcept { return starts_[node]; }
    /// Whether that list is in the order of the ranks.
    [[nodiscard]] bool is_in_rank_order() const noexcept { return is_in_rank_order_; }

    /// The ranks of this node, in their order.
    [[nodiscard]] Team node() const noexcept;
    /// The same, with those that share a cache side by side. Trees then cross between caches last.
    [[nodiscard]] Team neighbours() const noexcept;
    /// One rank for each node: the first, or on its own node `root`.
    [[nodiscard]] Team leaders(int root) const noexcept;
    /// The ranks that have the same index in their nodes as this rank has in its own. Call this
    /// only for an index that all nodes have.
    [[nodiscard]] Team column() const noexcept;

  private:
    static inline std::atomic<std::uint64_t> made_ = 0;

    std::uint64_t serial_ = ++made_;
    int me_;
    int index_in_node_ = 0;
    int index_among_neighbours_ = 0;
    int smallest_node_;
    bool is_in_rank_order_;
    bool is_crowded_ = false;
    std::vector<int> node_of_;
    std::vector<int> by_node_;
    std::vector<int> starts_;
    std::vector<int> leaders_;
    std::vector<int> neighbours_;
    std::vector<int> column_;
};

}  // namespace vrdma::coll
