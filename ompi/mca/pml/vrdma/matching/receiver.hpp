// The receiving side: messages meet receives, in whichever order the two come.
#pragma once

#include "matching/context.hpp"
#include "matching/credits.hpp"
#include "matching/rendezvous.hpp"

namespace vrdma::matching {

class Receiver {
  public:
    Receiver(Channel& channel, Credits& credits, Rendezvous& rendezvous)
        : channel_(channel), credits_(credits), rendezvous_(rendezvous) {}

    /// Gives a message that has left its queue to a receive.
    void accept(Request& receive, Message::Owner message) noexcept;
    /// Takes an unmatched message into host memory with no request, if all of its data is here and
    /// fits. Otherwise it returns false, and has done nothing.
    bool take_whole(Context& context, Message& message, const Payload& room,
                    Status& status) noexcept;
    /// The same for a pushed message that is the next in its sender's ring, and whose sender does
    /// not wait for the match. It looks up to `spins` times for each chunk. If it returns false,
    /// the message is still in the ring, though some of its data may be in `room` too.
    bool take_pushed(Endpoint& from, const Context& context, Pattern pattern, const Payload& room,
                     unsigned spins, Status& status) noexcept;
    /// Discards a message. If its sender is waiting for the match, it is told, and goes on.
    void drop(Message::Owner message, bool revoked) noexcept;
    void drop_unmatched(Context& context) noexcept;
    /// This rank is finalizing, so a message that finds no receive never will.
    void refuse_unmatched() noexcept { refuses_unmatched_ = true; }

    /// The usual case of on_eager(): the message is for the oldest receive, and fits its host
    /// buffer. Otherwise it returns false, and has done nothing.
    [[gnu::always_inline]] bool try_eager(Endpoint& from, Context& context, Envelope envelope,
                                          Bytes data) noexcept {
        Request* receive = context.posted.oldest();
        if (receive == nullptr || !Pattern{receive->rank, receive->tag}.matches(envelope) ||
            data.size() > receive->payload.size || receive->payload.device != nullptr ||
            envelope.source < 0) {
            return false;
        }
        receive->unlink();
        from.named_receives -= receive->rank != any_source ? 1 : 0;
        receive->status = {envelope.source, envelope.tag, data.size()};
        receive->outcome = Outcome::done;
        channel_.hand_back(*receive);
        receive->payload.unpack(0, data);
        credits_.give_back(from, cost_of(data.size()));
        return true;
    }
    /// Unless `send` is 0, a Fin is due at the match.
    void on_eager(Endpoint& from, Context& context, const Envelope& envelope, Bytes data,
                  std::uint64_t send) noexcept;
    /// Returns false for a malformed message.
    bool on_rts(Endpoint& from, Context& context, Bytes message) noexcept;

  private:
    static void match(Request& receive, const Envelope& envelope, std::size_t size) noexcept {
        receive.status = {envelope.source, envelope.tag, std::min(size, receive.payload.size)};
        receive.first_seen = 0;
        receive.outcome = size > receive.payload.size ? Outcome::truncated : Outcome::done;
    }
    /// Removes the oldest posted receive that matches, and returns it. Null if none does.
    static Request* take_posted(Endpoint& from, Context& context,
                                const Envelope& envelope) noexcept;
    /// A Message with room for its data, or for its Announcement.
    Message::Owner make(Endpoint& from, Tag kind, const Envelope& envelope,
                        std::size_t size) noexcept;
    /// Queues a message that has found no receive. Returns false if it was dropped instead.
    bool keep(Context& context, Message::Owner message) noexcept;
    /// A message has left its queue. Returns the credit that it holds.
    Debt release(Message& message) noexcept;
    void acknowledge(Endpoint& from, std::uint64_t send, bool revoked = false) noexcept;

    Channel& channel_;
    Credits& credits_;
    Rendezvous& rendezvous_;
    bool refuses_unmatched_ = false;
};

}  // namespace vrdma::matching
