// Flow control, on the receiver's side. A sender spends credit on each message and gets it back
// once that has been matched, which bounds the memory of unmatched messages.
//
// A program may need a message that stands behind more unmatched ones than the bound allows. So a
// sender that has run out says so, and is lent more if this rank has stopped matching its messages.
#pragma once

#include <functional>

#include "matching/channel.hpp"

namespace vrdma::matching {

class Credits {
  public:
    Credits(Channel& channel, std::size_t job_ranks);

    /// What a sender starts with.
    [[nodiscard]] std::int64_t window() const noexcept { return window_; }

    /// A message that cost so much has been matched, or dropped.
    void give_back(Endpoint& from, std::int64_t cost) noexcept {
        from.owed += cost;
        if (from.owed >= batch_) [[unlikely]] {
            give(from, from.owed);
        }
    }
    void on_stalled(Endpoint& from) noexcept;

    [[nodiscard]] bool idle() const noexcept { return stalls_.empty(); }
    /// `is_awaited` tells whether a receive or a probe could match a message from that endpoint.
    void progress(const std::function<bool(const Endpoint&)>& is_awaited) noexcept;

  private:
    /// The time and the polls since a stalled sender's last match, at which `owed` was as here.
    struct Stall {
        Endpoint* endpoint;
        std::int64_t owed;
        Millis since;
        unsigned polls;
    };

    /// Only if there is room. The sender may have left, and one that needs it says so.
    bool give(Endpoint& to, std::int64_t bytes) const noexcept;

    Channel& channel_;
    const std::int64_t window_;
    const std::int64_t batch_ = window_ / 4;  // of credit that is worth a message
    std::vector<Stall> stalls_;
};

}  // namespace vrdma::matching
