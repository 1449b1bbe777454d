// Which of a rank's rings it polls: those that are in use, so that a poll costs the same in a job
// of any size.
//
// Before the rank leaves a ring alone, it asks the writer to announce its next message, by a bit in
// the rank's Bell. The writer reads that request with no fence, and so may miss it while a message
// of its own is still on the way out of its core. The rank therefore polls on for a grace period.
#pragma once

#include <vector>

#include "lanes/shm/local_peer.hpp"

namespace vrdma::shm {

class PolledRings {
  public:
    /// The news that some claim has changed. Each of the other bits stands for a group of rings.
    static constexpr std::uint32_t claims_changed = 1;
    static std::uint32_t news_of(std::size_t ring) noexcept { return 2U << ring % groups; }

    /// The peer's `in` ring has that number.
    void add(LocalPeer& peer, std::size_t ring);
    void remove(LocalPeer& peer) noexcept;
    /// Polls the rings that have been announced.
    void take_news(std::uint32_t news) noexcept;

    /// It may change during any call that delivers a message.
    [[nodiscard]] const std::vector<LocalPeer*>& peers() const noexcept { return polled_; }

    /// Call this now and then.
    void drop_idle() noexcept {
        if (polled_.size() > always_polled) {
            sweep(false);
        }
    }
    /// Call this until it returns true. Any message will then ring the Bell.
    bool drop_all() noexcept {
        sweep(true);
        return polled_.empty();
    }

  private:
    static constexpr std::size_t groups = 29;
    /// So few cost less to poll than their announcements would.
    static constexpr std::size_t always_polled = 4;

    void sweep(bool drops_all) noexcept;

    std::array<std::vector<LocalPeer*>, groups> groups_;
    std::vector<LocalPeer*> polled_;
    Clock::time_point swept_;
};

}  // namespace vrdma::shm
