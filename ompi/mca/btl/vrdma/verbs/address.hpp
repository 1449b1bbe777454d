// How a rank's ports are reached, and which pairs of two ranks' ports can carry a connection.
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
    std::uint8_t mtu;       // an ibv_mtu
    std::uint8_t ethernet;  // RoCE, as against InfiniBand
};

struct Card {
    std::uint64_t secret;  // opens every control message to this rank
    std::uint64_t port_count;
    std::array<PortAddress, max_rails> ports;
};

/// Indices into two cards' ports.
struct Route {
    std::uint8_t mine;
    std::uint8_t theirs;
    bool operator==(const Route&) const = default;
};

/// Those on the closest subnets first. Both ends get the same list, if they differ in `i_am_first`.
std::vector<Route> routes_between(const Card& mine, const Card& theirs, bool i_am_first);

bool is_ipv4(const Gid& gid) noexcept;
bool is_link_local(const Gid& gid) noexcept;

/// An IP address, or a LID.
std::string to_string(const PortAddress& address);

}  // namespace vrdma::verbs
