// One port in use, with the queues that all connections through it share.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <optional>

#include "core/lane.hpp"
#include "verbs/ports.hpp"
#include "verbs/receive_queue.hpp"

namespace vrdma::verbs {

class Budget;

class Rail {
  public:
    /// Throws std::system_error.
    Rail(Port its_port, std::uint8_t its_index, const Settings& its_settings,
         RailCounters& its_counters);

    /// The next completion, or null. The rail keeps the batch that it has polled, so that a nested
    /// call goes on with it and order is kept. Valid until the next call.
    const ibv_wc* next_completion() noexcept {
        if (taken_ >= polled_) {
            taken_ = 0;
            polled_ = ibv_poll_cq(completions.get(), batch_size, batch_.data());
        }
        return taken_ < polled_ ? &batch_[static_cast<std::size_t>(taken_++)] : nullptr;
    }
    [[nodiscard]] bool has_batch() const noexcept { return taken_ < polled_; }
    /// Whether the last poll found the queue empty.
    [[nodiscard]] bool drained() const noexcept { return polled_ == 0; }
    [[nodiscard]] bool poll_failed() const noexcept { return polled_ < 0; }

    const Port port;
    const std::uint8_t index;  // also that of `pd` in the registry
    const Settings& settings;
    RailCounters& counters;
    /// RDMA requests in flight, for all peers. The completion queue has room for them.
    const unsigned max_rdma;
    const Pd pd;
    Cq completions;
    std::optional<ReceiveQueue> receives;
    unsigned rdma_in_flight = 0;
    std::uint8_t distance;  // as the port's, and again once the GPU is known
    bool down = false;      // by the port's last event
    bool warned = false;    // of this outage
    /// The device has failed for good. This alone is shared with the control thread.
    std::atomic<bool> gone = false;

  private:
    static constexpr int batch_size = 16;
    std::array<ibv_wc, batch_size> batch_{};
    int polled_ = 0;
    int taken_ = 0;
};

/// The rails of a process. While it lives, the registry pins memory for them.
class Rails : public std::deque<Rail> {
  public:
    /// Throws std::system_error.
    Rails(const Services& services, std::vector<Port> ports, const Budget& budget);

  private:
    /// Each rail's receive buffers are pinned in every rail's domain, so they all go first.
    struct Withdraw {
        void operator()(Rails* rails) const noexcept;
    };
    cuda_reg::Registry& registry_;
    std::unique_ptr<Rails, Withdraw> withdraw_{this};  // also if the constructor throws
};

}  // namespace vrdma::verbs
