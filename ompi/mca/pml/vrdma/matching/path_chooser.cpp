#include "matching/path_chooser.hpp"

#include <algorithm>
#include <utility>

namespace vrdma::matching {
namespace {

// Each part of a round has at least two messages, as programs take turns with their buffers.
constexpr std::size_t bytes_to_warm_up = std::size_t{512} << 10U;
constexpr std::size_t bytes_timed = std::size_t{1} << 20U;
constexpr unsigned longest_trial_period = 256;
// A program that sends under 2 GB/s spends its time elsewhere, and its pace says nothing of a path.
constexpr double highest_telling_cost = 0.5;
// Rounds on one path differ by up to this factor, so a read must gain more.
constexpr double chance = 1.1;
// A read that takes this much longer is not tried again soon. One that will prove faster may take
// half as long again in its first trial.
constexpr double clear_loss = 1.6;

}  // namespace

void PathChooser::note(std::size_t size, Clock::time_point time, bool is_first) noexcept {
    if (size != size_) {
        *this = {};
        size_ = size;
    }
    if (is_first && timed_since_ && bytes_ >= std::max(2 * size, bytes_timed)) {
        const Nanos spent = time - *std::exchange(timed_since_, std::nullopt);
        end_round(static_cast<double>(spent.count()) /
                  static_cast<double>(std::exchange(bytes_, 0)));
        return;
    }
    if (is_first && !timed_since_ && bytes_ >= std::max(2 * size, bytes_to_warm_up)) {
        timed_since_ = time;
        bytes_ = 0;
    }
    bytes_ += size;
}

void PathChooser::end_round(double cost) noexcept {
    std::array<double, 2>& costs = reads_ ? read_costs_ : copy_costs_;
    const bool was_trial = round_++ == next_trial_;
    costs = {was_trial ? cost : costs.back(), cost};
    const double copy = std::ranges::min(copy_costs_);
    const double read = std::ranges::min(read_costs_);
    // Only a trial can favour the read, or two slow rounds of copies would.
    const bool is_read_faster = (was_trial || reads_) && read * chance < copy;
    if (was_trial) {
        const bool has_changed = is_read_faster == reads_;
        trial_period_ = read > copy * clear_loss ? longest_trial_period
                        : has_changed            ? shortest_trial_period
                                      : std::min(4 * trial_period_, longest_trial_period);
        next_trial_ += trial_period_;
    }
    reads_ =
        std::min(copy, read) < highest_telling_cost && is_read_faster != (round_ == next_trial_);
}

}  // namespace vrdma::matching
