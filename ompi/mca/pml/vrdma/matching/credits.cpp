#include "matching/credits.hpp"

#include "matching/rendezvous.hpp"

namespace vrdma::matching {
namespace {

// A rank has stopped matching a sender's messages once it has polled often and for a while with no
// match. One that polls seldom has stopped after the longer time.
constexpr unsigned ticks_before_loan = 64;
constexpr Millis time_before_loan(10);
constexpr Millis longest_time_before_loan(100);

std::int64_t window_for(const Settings& settings, std::size_t job_ranks) {
    constexpr std::size_t mib = std::size_t{1} << 20U;
    return static_cast<std::int64_t>(
        settings.unmatched_limit.value_or(std::clamp(256 * mib / job_ranks, mib / 4, 4 * mib)));
}

}  // namespace

Credits::Credits(Channel& channel, Rendezvous& rendezvous, std::size_t job_ranks)
    : channel_(channel),
      rendezvous_(rendezvous),
      window_(window_for(channel.settings, job_ranks)) {}

void Credits::spend(Endpoint& from, std::int64_t budget, bool short_only) noexcept {
    for (Announcement* next = from.deferred.next(short_only); next != nullptr && budget > 0;
         next = from.deferred.next(short_only)) {
        next->unlink();
        from.deferred.stalled = false;
        budget -= cost_with_rts(next->rts.size);
        from.owed -= cost_with_rts(next->rts.size);
        rendezvous_.prefetch(from, *next);
    }
    if (budget <= 0) {
        return;
    }
    // Best effort: a sender that runs out will defer a message, which brings us here again.
    Peer& peer = from.peer;
    const CreditReturn credit_return{static_cast<std::uint64_t>(budget), short_only ? 1U : 0U};
    if (peer.id == channel_.transport.services().me || peer.lost || !peer.lane.is_present(peer) ||
        channel_.write(peer, tag::credit_return, encode(credit_return))) {
        from.owed -= budget;
    }
}

void Credits::lend(Endpoint& to, bool short_only) noexcept {
    const std::int64_t before = to.owed;
    spend(to, window_, short_only);
    channel_.counters.loans += to.owed != before ? 1 : 0;
    if (to.deferred.owed == before) {
        to.deferred.owed = to.owed;  // a loan is no match
    }
}

void Credits::on_deferred(Endpoint& from, Announcement& announcement) noexcept {
    Deferred& deferred = from.deferred;
    (announcement.rts.size <= short_message ? deferred.short_ones : deferred.longer_ones)
        .push(announcement);
    if (!std::exchange(deferred.is_listed, true)) {
        senders_.push_back(&from);
    }
}

void Credits::on_deferred_match(Endpoint& from, const Rts& rts) noexcept {
    if (from.owed > 0) {
        spend(from, from.owed, false);
    } else if (rts.size <= short_message && from.deferred.empty()) {
        // Unmatched messages hold all of the sender's credit, and would slow this exchange until
        // they are matched.
        lend(from, true);
    }
}

void Credits::on_blocked(Endpoint& peer) noexcept {
    if (std::exchange(peer.deferred.stalled, false) && !peer.deferred.empty()) {
        lend(peer, peer.deferred.longer_ones.empty());
    }
}

void Credits::tick() noexcept {
    const Millis time = now();
    std::erase_if(senders_, [&](Endpoint* sender) {
        Deferred& deferred = sender->deferred;
        if (std::exchange(deferred.owed, sender->owed) != sender->owed) {
            deferred.unmatched_since = time;
            deferred.ticks = 0;
        } else if (sender->owed > 0) {
            spend(*sender, sender->owed, false);
            deferred.owed = sender->owed;
        } else if (!deferred.short_ones.empty() &&
                   time - deferred.unmatched_since >= (++deferred.ticks >= ticks_before_loan
                                                           ? time_before_loan
                                                           : longest_time_before_loan)) {
            lend(*sender, true);
        }
        deferred.is_listed = !deferred.empty();
        return !deferred.is_listed;
    });
}

}  // namespace vrdma::matching
