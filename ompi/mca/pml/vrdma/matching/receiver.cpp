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

void Receiver::release(Message::Owner message) noexcept {
    Endpoint& from = *message->from;
    channel_.count_unmatched(-cost_of(message->length));
    if (message->kind != tag::rts) {
        credits_.give_back(from, credit_for(message->size, message->send != 0));
        return;
    }
    Announcement& announcement = message->announcement();
    if (announcement.is_linked()) {
        announcement.unlink();
        from.deferred.stalled = false;
    } else if (announcement.prefetch != nullptr || announcement.rts.deferral == Deferral::paid) {
        credits_.give_back(from, cost_of(message->size));
    }
}

void Receiver::drop(Message::Owner message, bool revoked) noexcept {
    if (message->kind != tag::rts) {
        acknowledge(*message->from, message->send, revoked);
    } else if (Prefetch* prefetch = message->announcement().prefetch) {
        prefetcher_.hand_over(*prefetch, nullptr);
    } else {
        acknowledge(*message->from, message->announcement().rts.send, revoked);
    }
    release(std::move(message));
}

void Receiver::drop_unmatched(Context& context) noexcept {
    while (Message::Owner message = context.unexpected.take_any()) {
        drop(std::move(message), context.revoked);
    }
}

void Receiver::accept(Request& receive, Message::Owner message) noexcept {
    match(receive, message->envelope, message->size);
    if (message->kind != tag::rts) {
        acknowledge(*message->from, message->send);
        channel_.deliver(receive, 0, message->bytes());
        channel_.finish(receive, receive.outcome);
    } else if (Prefetch* prefetch = message->announcement().prefetch) {
        prefetcher_.hand_over(*prefetch, &receive);
    } else {
        rendezvous_.start(receive, *message->from, message->announcement().rts);
    }
    release(std::move(message));
}

void Receiver::acknowledge(Endpoint& from, std::uint64_t send, bool revoked) noexcept {
    if (send != 0) {
        channel_.post(from.peer, tag::fin, encode(Fin{send, revoked ? 1U : 0U}));
    }
}

void Receiver::on_eager(Endpoint& from, Context& context, const Envelope& envelope,
                        Bytes data) noexcept {
    if (Request* receive = take_posted(from, context, envelope)) {
        match(*receive, envelope, data.size());
        channel_.deliver(*receive, 0, data);
        channel_.finish(*receive, receive->outcome);
        credits_.give_back(from, cost_of(data.size()));
    } else {
        Message::Owner message = make(from, tag::eager, envelope, data.size());
        copy_bytes(message->bytes().data(), data);
        keep(context, std::move(message));
    }
}

bool Receiver::on_rts(Endpoint& from, Context& context, Bytes message) noexcept {
    const auto rts = decode<Rts>(message);
    const bool is_deferred = rts && rts->deferral != Deferral::none;
    if (!rts || (is_deferred && rts->size > Head::max_size)) {
        return false;
    }
    if (Request* receive = take_posted(from, context, rts->envelope)) {
        match(*receive, rts->envelope, rts->size);
        rendezvous_.start(*receive, from, *rts);
        if (is_deferred) {
            credits_.on_deferred_match(from, *rts);
        }
        return true;
    }
    Message::Owner kept = make(from, tag::rts, rts->envelope, rts->size);
    auto* announcement = new (kept->bytes().data()) Announcement{{}, *rts};
    if (keep(context, std::move(kept)) && is_deferred) {
        credits_.on_deferred(from, *announcement);
    }
    return true;
}

bool Receiver::on_head(Endpoint& from, Context& context, Bytes message) noexcept {
    const auto head = decode_front<Head>(message);
    if (!head || head->size > Head::max_size || message.size() - sizeof(Head) > head->size) {
        return false;
    }
    Assembly& assembly = from.assembly;
    assembly = {*head, take_posted(from, context, head->envelope), nullptr, &context, head->size};
    if (assembly.receive != nullptr) {
        match(*assembly.receive, head->envelope, head->size);
        acknowledge(from, head->send);  // so that the Fin travels while the Tails do
    } else {
        assembly.message = make(from, tag::head, head->envelope, head->size);
        assembly.message->send = head->send;
    }
    ++assembling_;
    channel_.wake();
    assemble(from, message.subspan(sizeof(Head)));
    return true;
}

bool Receiver::on_tail(Endpoint& from, Bytes data) noexcept {
    if (data.empty() || data.size() > from.assembly.missing) {
        return false;
    }
    assemble(from, data);
    return true;
}

void Receiver::assemble(Endpoint& from, Bytes data) noexcept {
    Assembly& assembly = from.assembly;
    const Head& head = assembly.head;
    const std::size_t offset = head.size - assembly.missing;
    if (assembly.receive != nullptr) {
        channel_.deliver(*assembly.receive, offset, data);
    } else {
        copy_bytes(assembly.message->bytes().data() + offset, data);
    }
    assembly.missing -= data.size();
    if (assembly.missing > 0) {
        return;
    }
    --assembling_;
    if (head.size + sizeof(Head) > channel_.settings.max_message) {
        from.peer.lane.counters[TransferPath::pushed].add(head.size);
    }
    if (assembly.receive != nullptr) {
        channel_.finish(*assembly.receive, assembly.receive->outcome);
        credits_.give_back(from, credit_for(head.size, head.send != 0));
    } else if (assembly.context == nullptr) {
        drop(std::move(assembly.message), false);
    } else if (Request* receive = take_posted(from, *assembly.context, head.envelope)) {
        accept(*receive, std::move(assembly.message));
    } else {
        keep(*assembly.context, std::move(assembly.message));
    }
}

void Receiver::abandon(Endpoint& endpoint) noexcept {
    Assembly& assembly = endpoint.assembly;
    if (std::exchange(assembly.missing, 0) == 0) {
        return;
    }
    --assembling_;
    if (assembly.receive != nullptr) {
        channel_.fail(*assembly.receive, endpoint.peer);
    } else {
        release(std::move(assembly.message));
    }
}

}  // namespace vrdma::matching
