#include "matching/credits.hpp"

namespace vrdma::matching {
namespace {

// A rank that waits for the stalled sender itself lends after this many polls with no match.
constexpr unsigned polls_before_loan = 1024;
// Any other may be waiting for a third rank that waits for the sender.
constexpr Millis time_before_loan(100);

std::int64_t window_for(const Settings& settings, std::size_t job_ranks) {
    constexpr std::size_t mib = std::size_t{1} << 20U;
    return static_cast<std::int64_t>(
        settings.unmatched_limit.value_or(std::clamp(256 * mib / job_ranks, mib / 4, 4 * mib)));
}

}  // namespace

Credits::Credits(Channel& channel, std::size_t job_ranks)
    : channel_(channel), window_(window_for(channel.settings, job_ranks)) {}

bool Credits::give(Endpoint& to, std::int64_t bytes) const noexcept {
    assert(bytes > 0);
    const CreditReturn credit_return{static_cast<std::uint64_t>(bytes)};
    const bool needless = to.peer.id == channel_.transport.services().me || to.peer.lost ||
                          !to.peer.lane.is_present(to.peer);
    if (!needless &&
        !channel_.write(to.peer, tag::credit_return, encode(credit_return), {{}, 0, 0})) {
        return false;
    }
    to.owed -= bytes;
    to.stalled = false;
    return true;
}

void Credits::on_stalled(Endpoint& from) noexcept {
    from.stalled = true;
    std::erase_if(stalls_, [&](const Stall& stall) { return stall.endpoint == &from; });
    stalls_.push_back({&from, from.owed, now(), 0});
    channel_.wake();
}

void Credits::progress(const std::function<bool(const Endpoint&)>& is_awaited) noexcept {
    std::erase_if(stalls_, [](const Stall& stall) { return !stall.endpoint->stalled; });
    const Millis time = now();
    for (Stall& stall : stalls_) {
        Endpoint& sender = *stall.endpoint;
        if (sender.owed != stall.owed) {
            stall = {&sender, sender.owed, time, 0};
        }
        const bool polled_enough = ++stall.polls % polls_before_loan == 0;
        const bool waited_enough = time - stall.since >= time_before_loan;
        if (sender.owed > 0) {
            if (polled_enough || waited_enough || sender.owed >= batch_) {
                give(sender, sender.owed);
            }
        } else if (waited_enough || (polled_enough && is_awaited(sender))) {
            channel_.counters.loans += give(sender, window_) ? 1 : 0;
        }
    }
}

}  // namespace vrdma::matching
