// Chooses how long host messages go to one peer of this node: by two copies through shared memory,
// or by one read of the receiver's.
//
// Two copies are up to three times as fast for data that has just been written. A read is a third
// faster for a buffer that never changes, as that stays in the reader's cache. Much of either cost
// falls outside the transfer, when the program next uses the buffer. So this times the pace of the
// program itself, in rounds of a few messages, and now and then a round tries the other path.
// Only messages of one size have a pace, so it starts afresh whenever the size changes.
#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "core/clock.hpp"

namespace vrdma::matching {

class PathChooser {
  public:
    /// Up to this size, a read's system call costs more than it can gain.
    static constexpr std::size_t longest_not_read = std::size_t{128} << 10U;

    /// Whether the next message should be read, if it has that size.
    [[nodiscard]] bool reads(std::size_t size) const noexcept { return reads_ && size == size_; }
    /// A message that is longer than that has started, by the path that reads() gave. It `is_first`
    /// if no other is under way. The others of a burst follow at once, and so show no pace.
    void note(std::size_t size, Clock::time_point time, bool is_first) noexcept;

  private:
    static constexpr unsigned shortest_trial_period = 4;  // in rounds

    /// `cost` is the round's nanoseconds for each byte.
    void end_round(double cost) noexcept;

    std::size_t size_ = 0;  // of all messages that it has timed
    bool reads_ = false;    // in this round
    /// Two ranks that exchange data count the same rounds, and so try the other path together.
    std::uint64_t round_ = 0;
    std::uint64_t next_trial_ = 3;
    unsigned trial_period_ = shortest_trial_period;
    std::optional<Clock::time_point> timed_since_;  // empty while the round warms the caches
    std::size_t bytes_ = 0;                         // since then, or since it began
    /// The costs of each path's last two rounds. The lower one counts, as the other round may have
    /// been interrupted.
    std::array<double, 2> copy_costs_{HUGE_VAL, HUGE_VAL};
    std::array<double, 2> read_costs_{HUGE_VAL, HUGE_VAL};
};

}  // namespace vrdma::matching
