// The receiving side: messages meet receives, in whichever order the two come.
#pragma once

#include "matching/context.hpp"
#include "matching/credits.hpp"
#include "matching/rendezvous.hpp"
#include "matching/spares.hpp"

namespace vrdma::matching {

class Receiver {
  public:
    Receiver(Channel& channel, Credits& credits, Rendezvous& rendezvous)
        : channel_(channel), credits_(credits), rendezvous_(rendezvous) {}

    /// Gives a message that has left its queue to a receive.
    void accept(Request& receive, Message::Owner message) noexcept;

    /// Discards a message. If its sender is waiting for the match, it is told, and goes on.
    void drop(Message::Owner message, bool revoked) noexcept;
    void drop_unmatched(Context& context) noexcept;
    /// This rank is finalizing, so a message that finds no receive never will.
    void refuse_unmatched() noexcept { refuses_unmatched_ = true; }

    /// Matches a message that has all of its data, and delivers that or keeps it. Unless `send` is
    /// 0, a Fin is due at the match.
    [[gnu::always_inline]] void on_eager(Endpoint& from, Context& context, Envelope envelope,
                                         Bytes data, std::uint64_t send) noexcept {
        if (Request* receive = take_posted(from, context, envelope, data.size(), send)) [[likely]] {
            rendezvous_.deliver(*receive, data, {&from, credit_for(data.size(), send != 0)});
        } else {
            keep_eager(from, context, envelope, data, send);
        }
    }
    /// Copies this rank's own host data to the oldest posted receive. Returns false, and has done
    /// nothing, unless that matches and is in host memory too.
    [[gnu::always_inline]] bool deliver_own(Endpoint& self, Context& context, Envelope envelope,
                                            const Payload& data) noexcept {
        Request* receive = context.posted.first_if_matching(envelope);
        if (receive == nullptr || receive->payload.device != nullptr) {
            return false;
        }
        take_posted(self, context, envelope, data.size, 0);
        receive->payload.copy_from(data.part(0, receive->status.size));
        rendezvous_.end(*receive, Result::done, {&self, 0});
        return true;
    }
    /// These return false for a malformed message.
    bool on_rts(Endpoint& from, Context& context, Bytes message) noexcept;
    bool on_pushed(Endpoint& from, Context& context, Bytes message) noexcept;
    bool on_piece(Endpoint& from, Bytes piece) noexcept;
    /// Begins to assemble a message that has found no receive.
    Message::Owner expect(Endpoint& from, const Pushed& pushed, std::size_t head = 0) noexcept;
    /// Fails the receive of a message whose pieces will never all come.
    void abandon(Endpoint& from) noexcept;

  private:
    static void match(Request& receive, const Envelope& envelope, std::size_t size) noexcept {
        receive.status = {envelope.source, envelope.tag, std::min(size, receive.payload.size)};
        receive.first_seen = 0;
        receive.outcome = size > receive.payload.size ? Outcome::truncated : Outcome::done;
    }
    /// Matches the oldest posted receive that suits a message of that size. Null if none does.
    [[gnu::always_inline]] Request* take_posted(Endpoint& from, Context& context, Envelope envelope,
                                                std::size_t size, std::uint64_t send) noexcept {
        Request* receive = context.posted.take(envelope);
        if (receive != nullptr) [[likely]] {
            from.named_receives -= receive->rank != any_source ? 1 : 0;
            match(*receive, envelope, size);
            context.likely_size.note(receive->payload.size, receive->status.size);
            acknowledge(from, send);
        }
        return receive;
    }
    [[gnu::noinline]] void keep_eager(Endpoint& from, Context& context, Envelope envelope,
                                      Bytes data, std::uint64_t send) noexcept;
    void adopt_assembly(Request& receive, Message::Owner message, std::int64_t credit) noexcept;
    void end_assembly(Endpoint& from) noexcept;
    /// A Message with room for its data, or for its Announcement.
    Message::Owner make(Endpoint& from, Tag kind, const Envelope& envelope,
                        std::size_t size) noexcept;
    /// Queues a message that has found no receive. Returns false if it was dropped instead.
    bool keep(Context& context, Message::Owner message) noexcept;
    /// A message has left its queue. Returns the credit that it holds.
    Debt release(Message& message) noexcept;
    [[gnu::always_inline]] void acknowledge(Endpoint& from, std::uint64_t send,
                                            bool revoked = false) noexcept {
        if (send != 0) [[unlikely]] {
            channel_.post(from.peer, tag::fin, encode(Fin{send, revoked ? 1U : 0U}));
        }
    }

    Channel& channel_;
    Credits& credits_;
    Rendezvous& rendezvous_;
    bool refuses_unmatched_ = false;
    Spares spares_;
};

}  // namespace vrdma::matching
