#include "lanes/verbs/ports/pairing.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

namespace vrdma::verbs {
namespace {

// How close two ports are. Across a router it is the number of bits that their addresses share.
// InfiniBand ranks above RoCE, which may be a mere management network.
enum Closeness : int { apart = -1, one_subnet = 128, one_infiniband_subnet, one_port };

int common_bits(const Gid& a, const Gid& b) {
    const auto [at_a, at_b] = std::ranges::mismatch(a, b);
    const int whole = 8 * static_cast<int>(at_a - a.begin());
    return at_a == a.end() ? whole
                           : whole + std::countl_zero(static_cast<std::uint8_t>(*at_a ^ *at_b));
}

int closeness(const PortAddress& a, const PortAddress& b) {
    if (a.ethernet != b.ethernet || is_ipv4(a.gid) != is_ipv4(b.gid)) {
        return apart;
    }
    if (a.gid == b.gid) {
        return one_port;
    }
    const int common = common_bits(a.gid, b.gid);
    if (common >= std::max(a.subnet_bits, b.subnet_bits)) {
        return a.ethernet != 0 ? one_subnet : one_infiniband_subnet;
    }
    // Neither LIDs nor link-local addresses cross a router.
    return a.ethernet == 0 || is_link_local(a.gid) || is_link_local(b.gid) ? apart : common;
}

struct Candidate {
    PortPair pair;
    int closeness;
    unsigned speed;
};

std::vector<Candidate> list_candidates(const Address& mine, const Address& theirs) {
    std::vector<Candidate> candidates;
    candidates.reserve(max_rails * max_rails);
    for (std::size_t i = 0; i < std::min<std::size_t>(mine.port_count, max_rails); ++i) {
        for (std::size_t j = 0; j < std::min<std::size_t>(theirs.port_count, max_rails); ++j) {
            if (const int near = closeness(mine.ports[i], theirs.ports[j]); near != apart) {
                candidates.push_back({{static_cast<std::uint8_t>(i), static_cast<std::uint8_t>(j)},
                                      near,
                                      speed_between(mine.ports[i], theirs.ports[j])});
            }
        }
    }
    return candidates;
}

/// Whether `routed` crosses a router, and `other` is as fast without.
bool outdoes(const Candidate& other, const Candidate& routed) {
    return routed.closeness < one_subnet && other.closeness >= one_subnet &&
           other.speed >= routed.speed;
}

}  // namespace

bool share_a_subnet(const PortAddress& a, const PortAddress& b) noexcept {
    return closeness(a, b) >= one_subnet;
}

unsigned speed_between(const PortAddress& a, const PortAddress& b) noexcept {
    return std::max(1, std::min(a.speed * a.members, b.speed * b.members));
}

PairSet possible_pairs(const Address& mine, const Address& theirs) noexcept {
    const std::vector<Candidate> candidates = list_candidates(mine, theirs);
    PairSet possible;
    for (const Candidate& candidate : candidates) {
        const auto displaces_it = [&](const Candidate& other) {
            return outdoes(other, candidate) && (other.pair.mine == candidate.pair.mine ||
                                                 other.pair.theirs == candidate.pair.theirs);
        };
        if (std::ranges::none_of(candidates, displaces_it)) {
            possible |= candidate.pair;
        }
    }
    return possible;
}

PairSet choose_pairs(const Address& mine, const Address& theirs, PairSet allowed, bool i_am_first) {
    std::vector<Candidate> candidates = list_candidates(mine, theirs);
    std::erase_if(candidates, [&](const Candidate& each) { return !allowed.has(each.pair); });
    unsigned top = 0;
    for (const Candidate& candidate : candidates) {
        top = std::max(top, candidate.speed);
    }
    // Among equals, ports of the same number come first: separate InfiniBand fabrics often keep the
    // default subnet prefix, and nodes are cabled alike.
    std::ranges::sort(candidates, {}, [&](const Candidate& candidate) {
        const auto [i, j] = candidate.pair;
        return std::tuple(2 * candidate.speed < top, -candidate.closeness,
                          mine.ports[i].ordinal != theirs.ports[j].ordinal, i_am_first ? i : j,
                          i_am_first ? j : i);
    });

    // The pairs that are not kept here become spares. A slow network beside a faster one is mostly
    // there for management.
    if (!candidates.empty()) {
        const std::uint8_t ethernet = mine.ports[candidates.front().pair.mine].ethernet;
        std::erase_if(candidates, [&](const Candidate& each) {
            return 2 * each.speed < top || mine.ports[each.pair.mine].ethernet != ethernet;
        });
    }

    // First one to one, and then the ports that are left over share a partner.
    PairSet chosen;
    std::array<int, max_rails> mine_taken{};
    std::array<int, max_rails> theirs_taken{};
    for (const int taken : {0, 1}) {
        for (const Candidate& candidate : candidates) {
            const auto [i, j] = candidate.pair;
            if (mine_taken[i] + theirs_taken[j] == taken &&
                std::ranges::none_of(candidates, [&](const Candidate& other) {
                    return outdoes(other, candidate);
                })) {
                chosen |= candidate.pair;
                mine_taken[i] = theirs_taken[j] = 1;
            }
        }
    }
    return chosen;
}

}  // namespace vrdma::verbs
