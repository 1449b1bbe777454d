// Unreliable datagrams on one rail, for the control thread: they need no connection and no IP.
#pragma once

#include <functional>
#include <map>

#include "core/clock.hpp"
#include "verbs/ports/rail.hpp"

namespace vrdma::verbs {

class DatagramPort {
  public:
    /// The smallest MTU that there is.
    static constexpr std::size_t max_size = 256;
    /// For a burst of requests, as at a first all-to-all. What does not fit is sent again.
    static constexpr std::size_t receive_slots = 255;
    static constexpr std::size_t send_slots = 63;
    /// A routing header precedes each received datagram.
    static constexpr std::size_t slot_size = sizeof(ibv_grh) + max_size;
    static constexpr std::size_t footprint = (receive_slots + send_slots) * slot_size;

    /// Throws std::system_error.
    DatagramPort(cuda_reg::Registry& registry, Rail& rail);

    [[nodiscard]] Rail& rail() const noexcept { return rail_; }
    [[nodiscard]] PortAddress address() const noexcept;
    /// Takes up the port's new address or partition, at the next receive().
    void restart() noexcept { broken_ = moved_ = true; }
    /// Readable when receive() has something to do.
    [[nodiscard]] int descriptor() const noexcept { return channel_->fd; }

    /// May drop the datagram, as the network may. Throws std::system_error if there is no path.
    void send(const PortAddress& to, Bytes datagram);
    /// Passes on what has arrived, up to one full queue, so that a flood leaves time for other
    /// work. Returns whether there may be more. `take` may send.
    bool receive(const std::function<void(Bytes)>& take);
    /// Waits a moment, until no more than `left` of the datagrams have yet to leave.
    void linger(std::size_t left) noexcept;

  private:
    /// Finding a RoCE port can hold the thread up for a second, so neither outcome is sought often.
    struct Destination {
        Ah path;
        int error = EHOSTUNREACH;
        Millis retry_at{};
    };

    ibv_ah* path_to(const PortAddress& address);
    void start();
    void post_receive(std::size_t slot) noexcept;
    void reap_sends() noexcept;
    [[nodiscard]] std::byte* slot_memory(std::size_t slot) const noexcept;

    Rail& rail_;
    cuda_reg::Region memory_;
    CompletionChannel channel_;
    Cq arrivals_;
    Cq departures_;
    std::map<std::pair<Gid, std::uint16_t>, Destination> destinations_;
    /// By the ordinal of the far port: after a slow failure, no new one is sought until then.
    std::map<std::uint8_t, Millis> held_until_;
    const unsigned receive_depth_;
    const unsigned send_depth_;
    // Sends complete in order, so these two tell which slots are free.
    std::size_t sent_ = 0;
    std::size_t departed_ = 0;
    Qp qp_;
    bool broken_ = false;
    bool moved_ = false;
};

}  // namespace vrdma::verbs
