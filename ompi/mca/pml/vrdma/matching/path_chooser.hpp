// Chooses between the ring and cross-memory attach, for long messages of one size to one peer.
//
// Much of what a path costs falls outside the transfer, when the program next writes or reads a
// buffer that another core has cached. So what is measured is the pace of the program itself: the
// time from one send to the next. Now and then a few messages try the other path.
#pragma once

#include <array>
#include <chrono>

#include "core/settings.hpp"

namespace vrdma::matching {

class PathChooser {
  public:
    using Time = std::chrono::steady_clock::time_point;

    /// `size` is the rough size of the messages, and `lap` is the ring's capacity.
    PathChooser(std::size_t size, std::size_t lap, ShmPath guess);

    /// To be called as each message starts.
    ShmPath choose(std::size_t size, Time time) noexcept;

  private:
    /// Takes the time for each byte of the round of messages that has just ended.
    void end_round(double cost) noexcept;

    /// A round has twice this many messages. Its first half is not timed: after a change of path,
    /// that brings the ring and the buffers into the caches.
    const std::size_t half_;
    const ShmPath guess_;
    ShmPath best_;
    bool in_trial_ = false;
    std::size_t sent_ = 0;  // in this round
    Time started_{};
    std::size_t bytes_ = 0;
    std::array<double, 2> costs_{};  // of the last rounds on the best path
    double cost_at_trial_ = 0;       // of that path, when it last won; 0 before any trial
    unsigned rounds_changed_ = 0;
    unsigned rounds_to_trial_;
};

}  // namespace vrdma::matching
