#include "lanes/verbs/ports/gid.hpp"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>

#include "core/notice.hpp"

namespace vrdma::verbs {
namespace {

/// An IPv4 address, or its mask, goes into the last four bytes, behind those of `rest`.
Gid as_gid(const sockaddr& address, Gid rest) {
    if (address.sa_family == AF_INET) {
        std::memcpy(&rest[12], &reinterpret_cast<const sockaddr_in&>(address).sin_addr, 4);
    } else {
        std::memcpy(rest.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
    }
    return rest;
}

/// A GID does not tell its subnet, but the network interface that has the address does.
std::uint8_t subnet_bits(const Port& port) {
    ifaddrs* first = nullptr;
    const Owner<ifaddrs, freeifaddrs> list(port.is_ethernet() && getifaddrs(&first) == 0 ? first
                                                                                         : nullptr);
    const int family = is_ipv4(port.gid) ? AF_INET : AF_INET6;
    for (const ifaddrs* entry = list.get(); entry != nullptr; entry = entry->ifa_next) {
        if (entry->ifa_addr != nullptr && entry->ifa_netmask != nullptr &&
            entry->ifa_addr->sa_family == family &&
            as_gid(*entry->ifa_addr, port.gid) == port.gid) {
            Gid ones;
            ones.fill(UINT8_MAX);
            int bits = 0;
            for (const std::uint8_t byte : as_gid(*entry->ifa_netmask, ones)) {
                bits += std::popcount(byte);
            }
            return bits;
        }
    }
    return family == AF_INET ? 96 + 24 : 64;
}

}  // namespace

bool choose_gid(Port& port, std::optional<std::size_t> wanted) {
    int best = -1;
    std::string present;
    for (int index = 0; index < std::min(port.attributes.gid_tbl_len, UINT8_MAX + 1); ++index) {
        ibv_gid_entry entry{};
        if (ibv_query_gid_ex(port.context.get(), port.number, index, &entry, 0) != 0) {
            continue;  // a hole
        }
        Gid gid;
        std::ranges::copy(entry.gid.raw, gid.begin());
        present += (present.empty() ? "" : ", ") + std::to_string(index);
        if (gid == Gid{}) {
            continue;
        }
        // A port keeps the address that its peers know, for as long as it has that.
        const int merit = (gid == port.first_gid ? 8 : 0) +
                          (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 4 : 0) +
                          (is_link_local(gid) ? 0 : 2) + (is_ipv4(gid) ? 1 : 0);
        if (wanted ? *wanted == static_cast<std::size_t>(index) : merit > best) {
            best = merit;
            port.gid_index = static_cast<std::uint8_t>(index);
            port.gid = gid;
            port.roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
        }
    }
    if (wanted && best < 0) {
        throw BadParameter("gid_index", std::to_string(*wanted),
                           "auto, or an index in use on " + port.name + ": " + present);
    }
    port.subnet_bits = subnet_bits(port);
    return best >= 0;
}

}  // namespace vrdma::verbs
