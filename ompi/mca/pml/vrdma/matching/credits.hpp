// Flow control, on the receiver's side. A sender spends credit on the data of each eager message,
// and gets it back once that is in its receive's buffer. This bounds the memory of messages that
// wait for a receive, or for its kernels.
//
// A sender that is out of credit defers a message: it sends the envelope, and keeps the data. So a
// message can always be matched, whatever stands before it. As credit comes free, the receiver
// spends it on fetching deferred data, and returns what is left.
//
// A program that counts on its sends being buffered would then hang, so the receiver lends credit
// beyond the limit in two cases. It does for short messages once it has stopped matching those of
// that sender, and for any when the two ranks are blocked on each other.
#pragma once

#include "matching/channel.hpp"

namespace vrdma::matching {

class Rendezvous;

class Credits {
  public:
    Credits(Channel& channel, Rendezvous& rendezvous, std::size_t job_ranks);

    /// The credit that a sender starts with.
    [[nodiscard]] std::int64_t window() const noexcept { return window_; }

    /// Returns the credit of a message that has been matched or dropped.
    [[gnu::always_inline]] void give_back(Endpoint& from, std::int64_t cost) noexcept {
        from.owed += cost;
        if (from.owed >= batch_) [[unlikely]] {
            spend(from, from.owed, false);
        }
    }
    /// A message that was deferred for want of credit has found no receive.
    void on_deferred(Endpoint& from, Announcement& announcement) noexcept;
    /// Such a message has found its receive posted.
    void on_deferred_match(Endpoint& from, const Rts& rts) noexcept;
    /// This rank is blocked until that peer does something.
    void on_blocked(Endpoint& peer) noexcept;

    [[nodiscard]] bool has_deferred() const noexcept { return !senders_.empty(); }
    /// To be called once in every few progress calls.
    void tick() noexcept;

  private:
    /// Uses up to `budget` of the sender's credit to fetch its deferred messages, and gives the
    /// rest back to the sender.
    [[gnu::noinline]] void spend(Endpoint& from, std::int64_t budget, bool short_only) noexcept;
    void lend(Endpoint& to, bool short_only) noexcept;

    Channel& channel_;
    Rendezvous& rendezvous_;
    const std::int64_t window_;
    const std::int64_t batch_ = window_ / 4;  // of credit that is worth a message
    std::vector<Endpoint*> senders_;          // those that have deferred messages here
};

}  // namespace vrdma::matching
