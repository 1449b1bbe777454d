// The receiving side: messages meet receives, in whichever order the two come.
#pragma once

#include "matching/context.hpp"
#include "matching/credits.hpp"
#include "matching/rendezvous.hpp"

namespace vrdma::matching {

class Receiver {
  public:
    Receiver(Channel& channel, Credits& credits, Rendezvous& rendezvous, Prefetcher& prefetcher)
        : channel_(channel), credits_(credits), rendezvous_(rendezvous), prefetcher_(prefetcher) {}

    /// Gives a message that has left its queue to a receive.
    void accept(Request& receive, Message::Owner message) noexcept;
    /// Gives it to none. A sender that waits for its match is told, and goes on.
    void drop(Message::Owner message, bool revoked) noexcept;
    void drop_unmatched(Context& context) noexcept;
    /// This rank is finalizing, so a message that finds no receive never will.
    void refuse_unmatched() noexcept { refuses_unmatched_ = true; }

    /// The usual case of on_eager(): the message is for the oldest receive, and fits its host
    /// buffer. No Tail may be due. Otherwise it returns false, and has done nothing.
    [[gnu::always_inline]] bool try_eager(Endpoint& from, Context& context, Envelope envelope,
                                          Bytes data) noexcept {
        Request* receive = context.posted.oldest();
        if (receive == nullptr || !Pattern{receive->rank, receive->tag}.matches(envelope) ||
            data.size() > receive->payload.size || receive->payload.packer != nullptr ||
            envelope.source < 0) {
            return false;
        }
        receive->unlink();
        from.named_receives -= receive->rank != any_source ? 1 : 0;
        receive->status = {envelope.source, envelope.tag, data.size()};
        receive->outcome = Outcome::done;
        channel_.transport.complete(*receive);
        copy_bytes(receive->payload.data, data);
        credits_.give_back(from, cost_of(data.size()));
        return true;
    }
    void on_eager(Endpoint& from, Context& context, const Envelope& envelope, Bytes data) noexcept;
    /// These return false for a malformed message.
    bool on_head(Endpoint& from, Context& context, Bytes message) noexcept;
    bool on_tail(Endpoint& from, Bytes data) noexcept;
    bool on_rts(Endpoint& from, Context& context, Bytes message) noexcept;

    /// Whether no Tail is due.
    [[nodiscard]] bool idle() const noexcept { return assembling_ == 0; }
    /// Gives up the message that a lost peer had begun.
    void abandon(Endpoint& endpoint) noexcept;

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
    /// Frees a message that has been accepted or dropped, and its credit.
    void release(Message::Owner message) noexcept;
    void assemble(Endpoint& from, Bytes data) noexcept;
    void acknowledge(Endpoint& from, std::uint64_t send, bool revoked = false) noexcept;

    Channel& channel_;
    Credits& credits_;
    Rendezvous& rendezvous_;
    Prefetcher& prefetcher_;
    std::size_t assembling_ = 0;
    bool refuses_unmatched_ = false;
};

}  // namespace vrdma::matching
