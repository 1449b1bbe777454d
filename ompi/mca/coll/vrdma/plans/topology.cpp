#include "ompi/mca/coll/vrdma/plans/topology.hpp"

#include <algorithm>
#include <cassert>
#include <numeric>
#include <unordered_map>

namespace vrdma::coll {
namespace {

// Within a node, a piece is reduced while it is still in the cache. Between nodes it is long enough
// to be striped over the rails, and for its rendezvous not to matter.
// A fine piece within a node is one eager message.
constexpr Team::Pieces pieces_within_node{std::size_t{128} << 10U, std::size_t{8} << 10U};
constexpr Team::Pieces pieces_between_nodes{std::size_t{2} << 20U, std::size_t{2} << 20U};

}  // namespace

int Team::index_of(int rank) const noexcept {
    return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

Topology::Topology(std::span<const Site> sites, int me) : me_(me), by_node_(sites.size()) {
    std::unordered_map<std::uint32_t, int> numbers;
    starts_.push_back(0);
    for (const Site& site : sites) {
        const auto [entry, is_new] = numbers.try_emplace(site.node, nodes());
        if (is_new) {
            leaders_.push_back(size());
            starts_.push_back(0);
        }
        node_of_.push_back(entry->second);
        ++starts_[entry->second + 1];
    }
    smallest_node_ = *std::min_element(starts_.begin() + 1, starts_.end());
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::iota(by_node_.begin(), by_node_.end(), 0);
    std::ranges::stable_sort(by_node_, {}, [this](int rank) { return node_of_[rank]; });
    is_in_rank_order_ = std::ranges::is_sorted(by_node_);

    index_in_node_ = node().index_of(me);
    is_crowded_ =
        node().size() > 2 && node().size() <= most_in_crowd &&
        std::ranges::all_of(node().ranks, [&](int rank) { return sites[rank].shares_cores; });
    neighbours_.assign(node().ranks.begin(), node().ranks.end());
    std::ranges::stable_sort(neighbours_, {}, [&](int rank) { return sites[rank].cache; });
    index_among_neighbours_ = neighbours().index_of(me);
    for (int number = 0; number < nodes() && index_in_node_ < smallest_node_; ++number) {
        column_.push_back(by_node_[starts_[number] + index_in_node_]);
    }
}

Team Topology::node() const noexcept {
    const int number = node_of(me_);
    return {by_node().subspan(starts_[number], starts_[number + 1] - starts_[number]),
            index_in_node_, pieces_within_node, is_crowded_};
}

Team Topology::neighbours() const noexcept {
    return {neighbours_, index_among_neighbours_, pieces_within_node, is_crowded_};
}

Team Topology::leaders(int root) const noexcept {
    return {leaders_, node_of(me_), pieces_between_nodes, false, node_of(root), root};
}

Team Topology::column() const noexcept {
    assert(!column_.empty());
    return {column_, node_of(me_), pieces_between_nodes};
}

}  // namespace vrdma::coll
