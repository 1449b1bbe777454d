#include "lanes/verbs/ports/address.hpp"

#include <arpa/inet.h>

#include <algorithm>

namespace vrdma::verbs {

bool is_ipv4(const Gid& gid) noexcept {
    constexpr std::array<std::uint8_t, 12> mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    return std::equal(mapped.begin(), mapped.end(), gid.begin());
}

bool is_link_local(const Gid& gid) noexcept {
    return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254
                        : gid[0] == 0xfe && (gid[1] & 0xc0U) == 0x80;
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
