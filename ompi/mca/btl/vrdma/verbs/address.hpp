// How a rank's ports are reached, and which pairs of two ranks' ports carry connections.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/wire.hpp"

namespace vrdma::verbs {

using Gid = std::array<std::uint8_t, 16>;

struct PortAddress {
    Gid gid;
    std::uint32_t control_qp;
    std::uint16_t lid;
    std::uint16_t speed;       // gigabits a second
    std::uint8_t mtu;          // an ibv_mtu
    std::uint8_t ethernet;     // RoCE, as against InfiniBand
    std::uint8_t subnet_bits;  // of `gid`
    std::uint8_t distance;     // from the rank; see affinity.hpp
};

struct Card {
    std::uint64_t secret;  // opens every control message to this rank
    std::uint64_t port_count;
    std::array<PortAddress, max_rails> ports;
};

inline constexpr std::size_t max_routes = 2 * max_rails;

/// Indices into two cards' ports.
struct Route {
    std::uint8_t mine;
    std::uint8_t theirs;
    bool spare;  // tried only when the peer answers on no other
    bool operator==(const Route&) const = default;
};

/// Gives each port a partner on its link layer and subnet, or across a router if no subnet is
/// shared. Both ends get the same list, if they differ in `i_am_first`.
std::vector<Route> routes_between(const Card& mine, const Card& theirs, bool i_am_first);

bool is_ipv4(const Gid& gid) noexcept;
bool is_link_local(const Gid& gid) noexcept;

/// An IP address, or a LID.
std::string to_string(const PortAddress& address);

}  // namespace vrdma::verbs
