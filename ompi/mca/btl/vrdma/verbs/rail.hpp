// One port in use, with the queues that all connections through it share.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "core/lane.hpp"
#include "verbs/ports.hpp"
#include "verbs/receive_queue.hpp"

namespace vrdma::verbs {

class Rail {
  public:
    /// RDMA requests in flight on a rail, for all peers. The completion queue has room for them.
    static constexpr unsigned max_rdma = 512;

    /// Throws std::system_error.
    Rail(Port its_port, std::uint8_t its_index);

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
    const Pd pd;
    Cq completions;
    std::optional<ReceiveQueue> receives;
    unsigned rdma_in_flight = 0;

  private:
    static constexpr int batch_size = 16;
    std::array<ibv_wc, batch_size> batch_{};
    int polled_ = 0;
    int taken_ = 0;
};

/// The rails of a process. While it lives, the registry pins memory for them.
class Rails : public std::deque<Rail> {
  public:
    /// `packet_size` is that of a receive buffer. Throws BadParameter or std::system_error.
    Rails(const Services& services, std::vector<Port> ports, std::size_t packet_size);

  private:
    struct Withdraw {
        void operator()(cuda_reg::Registry* registry) const noexcept { registry->set_domains({}); }
    };
    std::unique_ptr<cuda_reg::Registry, Withdraw> registry_;
};

/// The soft limit on locked memory, in bytes.
std::size_t memlock_limit() noexcept;

}  // namespace vrdma::verbs
