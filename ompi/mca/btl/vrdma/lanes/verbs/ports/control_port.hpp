// The control thread's end of a rail: its datagrams, and the paths to far ports.
#pragma once

#include <functional>
#include <map>

#include "lanes/verbs/ports/datagram_port.hpp"

namespace vrdma::verbs {

class ControlPort {
  public:
    /// Throws std::system_error.
    ControlPort(cuda_reg::Registry& registry, Rail& rail);

    [[nodiscard]] Rail& rail() const noexcept { return rail_; }
    [[nodiscard]] PortAddress address() const noexcept;
    /// The port has come up again, or with `has_moved` has a new address or partition.
    void on_change(bool has_moved) noexcept;
    /// Readable when receive() has something to do.
    [[nodiscard]] int descriptor() const noexcept { return datagrams_.descriptor(); }

    /// These two throw std::system_error if there is no path. The datagram may be dropped.
    const Path& path_to(const PortAddress& address);
    void send(const PortAddress& to, Bytes datagram);
    /// Passes on what has arrived, up to one full queue, so that a flood leaves time for other
    /// work. Returns whether there may be more. `take` may send.
    bool receive(const std::function<void(Bytes)>& take);
    /// If the port is broken, receive() tries to mend it.
    [[nodiscard]] bool is_broken() const noexcept { return datagrams_.is_broken(); }
    /// Waits a moment for all datagrams to leave.
    void linger() noexcept { datagrams_.linger(0); }

  private:
    /// The cached path to a far port, or the failure to find one. A search for a RoCE port can
    /// block the thread for a second, so it is seldom repeated.
    struct Destination {
        Path path;
        int error = EHOSTUNREACH;
        Millis retry_at{};
    };

    Rail& rail_;
    DatagramPort datagrams_;
    std::map<std::pair<Gid, std::uint16_t>, Destination> destinations_;
    /// For each far port's ordinal: after a search has failed slowly, no new one starts until this
    /// time.
    std::map<std::uint8_t, Millis> held_until_;
};

}  // namespace vrdma::verbs
