// How a rank wakes a thread of another on its node that sleeps on descriptors: by a datagram to an
// abstract socket. Where that cannot be sent, as between network namespaces, the thread wakes later
// by the clock.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cinttypes>
#include <cstdio>

#include "core/thread.hpp"
#include "lanes/shm/segment.hpp"

namespace vrdma::shm {

class Doorbell {
  public:
    /// Throws std::system_error.
    explicit Doorbell(const Address& owner)
        : socket_("socket", socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
        const sockaddr_un name = name_of(owner);
        if (bind(socket_.number, reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0) {
            throw std::system_error(errno, std::generic_category(), "bind");
        }
    }

    void ring(const Address& other) const noexcept {
        const sockaddr_un name = name_of(other);
        sendto(socket_.number, nullptr, 0, 0, reinterpret_cast<const sockaddr*>(&name),
               sizeof name);
    }

    /// Returns a descriptor that the next ring makes readable.
    [[nodiscard]] int listen() const noexcept {
        while (recv(socket_.number, nullptr, 0, 0) == 0) {
        }
        return socket_.number;
    }

  private:
    static sockaddr_un name_of(const Address& address) noexcept {
        sockaddr_un name{AF_UNIX, {}};
        std::snprintf(&name.sun_path[1], sizeof name.sun_path - 1, "vrdma doorbell %" PRIx64,
                      address.secret);
        return name;
    }

    FileDescriptor socket_;
};

}  // namespace vrdma::shm
