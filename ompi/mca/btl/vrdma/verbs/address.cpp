#include "verbs/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <tuple>

namespace vrdma::verbs {
namespace {

constexpr int subnet_bits = 64;  // of an InfiniBand GID

int common_bits(const Gid& a, const Gid& b) {
    const auto [at_a, at_b] = std::ranges::mismatch(a, b);
    const int whole = 8 * static_cast<int>(at_a - a.begin());
    return at_a == a.end() ? whole
                           : whole + std::countl_zero(static_cast<std::uint8_t>(*at_a ^ *at_b));
}

/// Negative if the two cannot talk.
int closeness(const PortAddress& a, const PortAddress& b) {
    if (a.ethernet != b.ethernet) {
        return -1;
    }
    const int common = common_bits(a.gid, b.gid);
    if (a.ethernet != 0) {
        return is_ipv4(a.gid) == is_ipv4(b.gid) ? common : -1;
    }
    // LIDs reach one subnet only. It ranks above RoCE, which may be a mere management network.
    return common >= subnet_bits ? 256 : -1;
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
    std::vector<Route> routes;
    for (std::uint8_t i = 0; i < std::min(mine.port_count, max_rails); ++i) {
        for (std::uint8_t j = 0; j < std::min(theirs.port_count, max_rails); ++j) {
            if (closeness(mine.ports[i], theirs.ports[j]) >= 0) {
                routes.push_back({i, j});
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
