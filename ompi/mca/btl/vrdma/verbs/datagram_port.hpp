// Unreliable datagrams on one rail, for the control thread: they need no connection and no IP.
#pragma once

#include <functional>
#include <vector>

#include "verbs/rail.hpp"

namespace vrdma::verbs {

class DatagramPort {
  public:
    /// The smallest MTU that there is.
    static constexpr std::size_t max_size = 256;

    /// Throws std::system_error.
    DatagramPort(cuda_reg::Registry& registry, Rail& rail);

    [[nodiscard]] PortAddress address() const noexcept;
    /// Readable when receive() has something to do.
    [[nodiscard]] int descriptor() const noexcept { return channel_->fd; }

    /// May drop the datagram, as the network may. Throws std::system_error if there is no path.
    void send(const PortAddress& to, Bytes datagram);
    /// Passes on all that has arrived. `take` may send.
    void receive(const std::function<void(Bytes)>& take);
    /// Waits a moment for what was sent to leave.
    void linger() noexcept;

  private:
    void start();
    void post_receive(std::size_t slot) noexcept;
    void reap_sends() noexcept;
    [[nodiscard]] std::byte* slot_memory(std::size_t slot) const noexcept;

    Rail& rail_;
    cuda_reg::Region memory_;
    CompletionChannel channel_;
    Cq arrivals_;
    Cq departures_;
    std::vector<Ah> paths_;  // by send slot; null if the slot is free
    Qp qp_;
    bool broken_ = false;
};

/// Reads of `descriptor` will no longer wait. Throws std::system_error.
void make_non_blocking(int descriptor);

}  // namespace vrdma::verbs
