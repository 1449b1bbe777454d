#include "verbs/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <tuple>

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

/// Every pair of ports that could talk, the closest first.
std::vector<Route> candidates(const Card& mine, const Card& theirs, bool i_am_first) {
    std::vector<Route> routes;
    for (std::size_t i = 0; i < std::min(mine.port_count, max_rails); ++i) {
        for (std::size_t j = 0; j < std::min(theirs.port_count, max_rails); ++j) {
            if (closeness(mine.ports[i], theirs.ports[j]) != apart) {
                routes.push_back(
                    {static_cast<std::uint8_t>(i), static_cast<std::uint8_t>(j), true});
            }
        }
    }
    // Among equals, ports of the same number come first: separate InfiniBand fabrics often keep the
    // default subnet prefix, and nodes are cabled alike.
    std::ranges::sort(routes, {}, [&](Route route) {
        return std::tuple(-closeness(mine.ports[route.mine], theirs.ports[route.theirs]),
                          route.mine != route.theirs, i_am_first ? route.mine : route.theirs,
                          i_am_first ? route.theirs : route.mine);
    });
    return routes;
}

}  // namespace

bool is_ipv4(const Gid& gid) noexcept {
    constexpr std::array<std::uint8_t, 12> mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    return std::equal(mapped.begin(), mapped.end(), gid.begin());
}

bool is_link_local(const Gid& gid) noexcept {
    return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254
                        : gid[0] == 0xfe && (gid[1] & 0xc0U) == 0x80;
}

std::vector<Route> routes_between(const Card& mine, const Card& theirs, bool i_am_first) {
    std::vector<Route> routes = candidates(mine, theirs, i_am_first);
    const auto routed = [&](Route route) {
        return closeness(mine.ports[route.mine], theirs.ports[route.theirs]) < one_subnet;
    };
    const bool share_a_subnet = !routes.empty() && !routed(routes.front());

    // First one to one, and then the ports that are left over share a partner.
    std::array<int, max_rails> mine_taken{};
    std::array<int, max_rails> theirs_taken{};
    for (const int taken : {0, 1}) {
        for (Route& route : routes) {
            if (mine_taken[route.mine] + theirs_taken[route.theirs] == taken &&
                !(share_a_subnet && routed(route))) {
                route.spare = false;
                mine_taken[route.mine] = theirs_taken[route.theirs] = 1;
            }
        }
    }
    std::erase_if(routes, [&](Route route) {
        return share_a_subnet && routed(route) &&
               mine_taken[route.mine] + theirs_taken[route.theirs] > 0;
    });
    std::stable_partition(routes.begin(), routes.end(), [](Route route) { return !route.spare; });
    routes.resize(std::min(routes.size(), max_routes));
    return routes;
}

std::string to_string(const PortAddress& address) {
    if (address.ethernet == 0) {
        return "LID " + std::to_string(address.lid);
    }
    std::array<char, INET6_ADDRSTRLEN> text{};
    const bool short_form = is_ipv4(address.gid);
    inet_ntop(short_form ? AF_INET : AF_INET6, &address.gid[short_form ? 12 : 0], text.data(),
              text.size());
    return text.data();
}

}  // namespace vrdma::verbs
