#include "reports/observer.hpp"

namespace vrdma {
namespace {

using namespace std::chrono_literals;

constexpr Millis period = 20ms;
// With no progress call for this long, the rank was outside MPI.
constexpr Millis longest_gap = 1s;
// Dating the pending requests means walking all of them. That may take at most one part in so many
// of the time.
constexpr int walks_share = 100;

}  // namespace

Millis Observer::sample(Millis time) {
    const Millis gap = time - sampled_;
    if (gap < period) {
        return time - active_;
    }
    sampled_ = time;
    const std::uint64_t activity = ReportFace(transport_).activity();
    const bool idle = std::exchange(activity_, activity) == activity && gap < longest_gap;
    active_ = idle ? active_ : time;
    if (idle) {
        for (const Peer* peer : ReportFace(transport_).awaited_peers()) {
            waited_[peer->id] += std::min(gap, 2 * period);
        }
    }
    if (time >= next_walk_) {
        pending(time);
        next_walk_ = time + std::max<Millis>(idle ? 100ms : 1s, walks_share * (now() - time));
    }
    return time - active_;
}

std::vector<Observer::Entry> Observer::pending(Millis time) {
    // In tenths of a second, and never 0. The differences below hold when it wraps.
    const std::uint32_t stamp = std::max(static_cast<std::uint32_t>(time / 100ms), 1U);
    std::vector<Entry> entries;
    ReportFace(transport_).visit_pending([&](const Pending& item) {
        if (item.first_seen != nullptr && *item.first_seen == 0) {
            *item.first_seen = stamp;
        }
        entries.push_back({item, item.first_seen != nullptr ? (stamp - *item.first_seen) / 10 : 0});
    });
    std::ranges::stable_sort(entries, std::greater{}, &Entry::seconds);
    return entries;
}

Millis Observer::waited_for(PeerId peer) const {
    const auto found = waited_.find(peer);
    return found != waited_.end() ? found->second : Millis{};
}

}  // namespace vrdma
