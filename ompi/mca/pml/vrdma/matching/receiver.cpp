#include "matching/receiver.hpp"

namespace vrdma::matching {

Request* Receiver::take_posted(Endpoint& from, Context& context,
                               const Envelope& envelope) noexcept {
    Request* receive = context.posted.take(envelope);
    from.named_receives -= receive != nullptr && receive->rank != any_source ? 1 : 0;
    return receive;
}

Message::Owner Receiver::make(Endpoint& from, Tag kind, const Envelope& envelope,
                              std::size_t size) noexcept {
    Message::Owner message =
        Message::make(from, kind, envelope, size, kind == tag::rts ? sizeof(Announcement) : size);
    channel_.count_unmatched(cost_of(message->length));
    return message;
}

bool Receiver::keep(Context& context, Message::Owner message) noexcept {
    if (context.revoked || refuses_unmatched_) [[unlikely]] {
        drop(std::move(message), context.revoked);
        return false;
    }
    context.unexpected.push(std::move(message));
    return true;
}

Debt Receiver::release(Message& message) noexcept {
    Endpoint& from = *message.from;
    channel_.count_unmatched(-cost_of(message.length));
    if (message.kind != tag::rts) {
        return {&from, credit_for(message.size, message.send != 0)};
    }
    Announcement& announcement = message.announcement();
    if (announcement.is_linked()) {
        announcement.unlink();
        from.deferred.stalled = false;
    }
    return {&from, announcement.prefetch != nullptr ? cost_with_rts(message.size) : 0};
}

void Receiver::drop(Message::Owner message, bool revoked) noexcept {
    const Debt debt = release(*message);
    acknowledge(*message->from, message->send, revoked);
    if (message->kind != tag::rts) {
        credits_.give_back(*debt.to, debt.credit);
    } else if (Prefetch* prefetch = message->announcement().prefetch) {
        rendezvous_.hand_over(*prefetch, nullptr, debt);
    } else {
        acknowledge(*message->from, message->announcement().rts.send, revoked);
    }
}

void Receiver::drop_unmatched(Context& context) noexcept {
    while (Message::Owner message = context.unexpected.take_any()) {
        drop(std::move(message), context.revoked);
    }
}

void Receiver::accept(Request& receive, Message::Owner message) noexcept {
    const Debt debt = release(*message);
    match(receive, message->envelope, message->size);
    acknowledge(*message->from, message->send);
    if (message->kind != tag::rts && receive.follows_kernels() &&
        rendezvous_.deliver_after_kernels(receive, message->bytes(), debt)) [[unlikely]] {
        return;
    }
    channel_.follow_kernels(receive);
    if (message->kind != tag::rts) {
        rendezvous_.deliver(receive, message->bytes(), debt);
    } else if (Prefetch* prefetch = message->announcement().prefetch) {
        rendezvous_.hand_over(*prefetch, &receive, debt);
    } else {
        rendezvous_.start(receive, message->announcement().rts, debt,
                          !receive.blocking && channel_.settings.background_progress);
    }
}

bool Receiver::take_whole(Context& context, Message& message, const Payload& room,
                          Status& status) noexcept {
    if (message.kind != tag::eager || message.size > room.size) {
        return false;
    }
    status = message.status();
    room.unpack(0, message.bytes());
    drop(context.unexpected.take(message), false);
    return true;
}

bool Receiver::take_pushed(Endpoint& from, const Context& context, Pattern pattern,
                           const Payload& room, unsigned spins, Status& status) noexcept {
    Rts rts{};
    const auto suits = [&](Tag tag, Bytes message) {
        if (tag != tag::rts || message.size() != sizeof rts) {
            return false;
        }
        rts = load<Rts>(message);
        return rts.offering == Offering::pushed && rts.send == 0 && rts.size > 0 &&
               rts.size <= room.size && rts.envelope.context == context.id &&
               rts.envelope.source >= 0 && pattern.matches(rts.envelope);
    };
    RingReader scout = from.peer.inbound->scout();
    if (spins == 1 || !scout.read_if(suits) ||
        !channel_.transport.pipeline().take_pushed(from.peer, scout, room.part(0, rts.size),
                                                   spins)) {
        return false;
    }
    from.peer.inbound->catch_up_with(scout);
    status = {rts.envelope.source, rts.envelope.tag, rts.size};
    credits_.give_back(from, cost_with_rts(rts.size));
    return true;
}

void Receiver::acknowledge(Endpoint& from, std::uint64_t send, bool revoked) noexcept {
    if (send != 0) {
        channel_.post(from.peer, tag::fin, encode(Fin{send, revoked ? 1U : 0U}));
    }
}

void Receiver::on_eager(Endpoint& from, Context& context, const Envelope& envelope, Bytes data,
                        std::uint64_t send) noexcept {
    if (Request* receive = take_posted(from, context, envelope)) {
        match(*receive, envelope, data.size());
        acknowledge(from, send);
        rendezvous_.deliver(*receive, data, {&from, credit_for(data.size(), send != 0)});
    } else {
        Message::Owner message = make(from, tag::eager, envelope, data.size());
        message->send = send;
        copy_bytes(message->bytes().data(), data);
        keep(context, std::move(message));
    }
}

bool Receiver::on_rts(Endpoint& from, Context& context, Bytes message) noexcept {
    if (message.size() != sizeof(Rts)) {
        return false;
    }
    const auto rts = load<Rts>(message);
    const bool is_pushed = rts.offering == Offering::pushed;
    if (((is_pushed || rts.deferral != Deferral::none) &&
         rts.size > channel_.settings.slab_size()) ||
        (is_pushed && (rts.size == 0 || channel_.transport.pipeline().is_expecting(from.peer)))) {
        return false;
    }
    const bool is_unpaid = !rts.is_paid() && rts.deferral != Deferral::none;
    if (Request* receive = take_posted(from, context, rts.envelope)) {
        match(*receive, rts.envelope, rts.size);
        acknowledge(from, is_pushed ? rts.send : 0);  // so that the Fin travels while the chunks do
        // More credit would only pile up data behind the receive's kernels.
        if (is_unpaid && channel_.transport.copier().behind_kernels() == 0) {
            credits_.on_deferred_match(from, rts);
        }
        rendezvous_.start(*receive, rts, {&from, rts.is_paid() ? cost_with_rts(rts.size) : 0},
                          false);
        return true;
    }
    Message::Owner kept = make(from, tag::rts, rts.envelope, rts.size);
    auto* announcement = new (kept->bytes().data()) Announcement{{}, rts};
    kept->send = is_pushed ? rts.send : 0;
    if (rts.is_paid()) {
        rendezvous_.prefetch(from, *announcement);
    }
    if (keep(context, std::move(kept)) && is_unpaid) {
        credits_.on_deferred(from, *announcement);
    }
    return true;
}

}  // namespace vrdma::matching
