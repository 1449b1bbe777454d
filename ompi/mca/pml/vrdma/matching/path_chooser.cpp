#include "matching/path_chooser.hpp"

#include <algorithm>

namespace vrdma::matching {
namespace {

// The ring can be four times as slow, so a guess of it is soon tried. Cross-memory attach is never
// as far behind, so its first trial can wait a little longer.
constexpr unsigned first_rounds_on_ring = 2;
constexpr unsigned first_rounds_on_cma = 8;
// Trials are so far apart that they cost about this share of the time.
constexpr double trials_share = 0.01;
constexpr double fewest_rounds = 8;
constexpr double most_rounds = 512;
// Rounds on one path differ by this share, so a smaller gain does not overturn the guess.
constexpr double chance = 0.1;
// If the pace stays this far from what it was, the program or the cores' places have changed.
constexpr double change = 1.3;
constexpr unsigned rounds_to_believe = 3;

ShmPath other(ShmPath path) {
    return path == ShmPath::ring ? ShmPath::cma : ShmPath::ring;
}

}  // namespace

PathChooser::PathChooser(std::size_t size, std::size_t lap, ShmPath guess)
    : half_(2 * (lap / (2 * size + 1) + 1)),
      guess_(guess),
      best_(guess),
      rounds_to_trial_(guess == ShmPath::ring ? first_rounds_on_ring : first_rounds_on_cma) {}

ShmPath PathChooser::choose(std::size_t size, Time time) noexcept {
    if (sent_ == 2 * half_) {
        const auto spent = std::max(time - started_, Time::duration(1));
        end_round(static_cast<double>(spent.count()) / static_cast<double>(bytes_));
        sent_ = 0;
    }
    if (sent_++ == half_) {
        started_ = time;
        bytes_ = 0;
    }
    bytes_ += size;
    return in_trial_ ? other(best_) : best_;
}

void PathChooser::end_round(double cost) noexcept {
    if (!in_trial_) {
        costs_ = {costs_[1], cost};
        const bool changed = cost_at_trial_ > 0 &&
                             (cost > cost_at_trial_ * change || cost * change < cost_at_trial_);
        rounds_changed_ = changed ? rounds_changed_ + 1 : 0;
        in_trial_ = --rounds_to_trial_ == 0 || rounds_changed_ == rounds_to_believe;
        return;
    }
    // Use the faster of the last two rounds, since one may have been interrupted. If a path still
    // loses by such chance, its next trial comes soon.
    const double to_beat = std::ranges::min(costs_);
    const double loss = cost / to_beat - 1;
    best_ = loss < (best_ == guess_ ? -chance : 0) ? other(best_) : best_;
    cost_at_trial_ = std::min(cost, to_beat);
    rounds_to_trial_ =
        static_cast<unsigned>(std::clamp(loss / trials_share, fewest_rounds, most_rounds));
    rounds_changed_ = 0;
    in_trial_ = false;
}

}  // namespace vrdma::matching
