#include "matching/receiver.hpp"

namespace vrdma::matching {

Message::Owner Receiver::keep(Endpoint& from, Tag kind, const Envelope& envelope, std::size_t size,
                              Bytes bytes) noexcept {
    Message::Owner message =
        Message::make(from, kind, envelope, size, kind == tag::rts ? sizeof(Rts) : size);
    copy_bytes(message->bytes().data(), bytes);
    Counters& counters = channel_.counters;
    counters.unmatched_bytes += cost_of(message->length);
    counters.unmatched_peak = std::max(counters.unmatched_peak, counters.unmatched_bytes);
    return message;
}

void Receiver::drop(Message::Owner message) noexcept {
    channel_.counters.unmatched_bytes -= cost_of(message->length);
    credits_.give_back(*message->from, cost_of(message->length));
}

void Receiver::accept(Request& receive, Message::Owner message) noexcept {
    match(receive, message->envelope, message->size);
    if (message->kind == tag::rts) {
        rendezvous_.start(receive, *message->from, *decode<Rts>(message->bytes()));
    } else {
        channel_.deliver(receive, 0, message->bytes());
        channel_.finish(receive, receive.outcome);
        acknowledge(*message->from, message->send);
    }
    drop(std::move(message));
}

void Receiver::acknowledge(Endpoint& from, std::uint64_t send) noexcept {
    if (send != 0) {
        channel_.post(from.peer, tag::fin, encode(Fin{send}));
    }
}

void Receiver::on_eager(Endpoint& from, Context& context, const Envelope& envelope,
                        Bytes data) noexcept {
    if (Request* receive = context.posted.take(envelope)) {
        match(*receive, envelope, data.size());
        channel_.deliver(*receive, 0, data);
        channel_.finish(*receive, receive->outcome);
        credits_.give_back(from, cost_of(data.size()));
    } else {
        context.unexpected.push(keep(from, tag::eager, envelope, data.size(), data));
    }
}

bool Receiver::on_rts(Endpoint& from, Context& context, Bytes message) noexcept {
    const auto rts = decode<Rts>(message);
    if (!rts) {
        return false;
    }
    if (Request* receive = context.posted.take(rts->envelope)) {
        match(*receive, rts->envelope, rts->size);
        rendezvous_.start(*receive, from, *rts);
        credits_.give_back(from, cost_of(sizeof(Rts)));
    } else {
        context.unexpected.push(keep(from, tag::rts, rts->envelope, rts->size, message));
    }
    return true;
}

bool Receiver::on_head(Endpoint& from, Context& context, Bytes message) noexcept {
    const auto head = decode_front<Head>(message);
    if (!head || head->size > Head::max_size || message.size() - sizeof(Head) > head->size) {
        return false;
    }
    Assembly& assembly = from.assembly;
    assembly = {*head, context.posted.take(head->envelope), nullptr, &context, head->size};
    if (assembly.receive != nullptr) {
        match(*assembly.receive, head->envelope, head->size);
    } else {
        assembly.message = keep(from, tag::head, head->envelope, head->size, {});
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
        acknowledge(from, head.send);
        credits_.give_back(from, cost_of(head.size));
    } else if (assembly.context == nullptr) {
        drop(std::move(assembly.message));
    } else if (Request* receive = assembly.context->posted.take(head.envelope)) {
        accept(*receive, std::move(assembly.message));
    } else {
        assembly.context->unexpected.push(std::move(assembly.message));
    }
}

void Receiver::abandon(Endpoint& endpoint) noexcept {
    Assembly& assembly = endpoint.assembly;
    if (std::exchange(assembly.missing, 0) == 0) {
        return;
    }
    --assembling_;
    if (assembly.receive != nullptr) {
        channel_.finish(*assembly.receive, Outcome::failed);
    } else {
        drop(std::move(assembly.message));
    }
}

}  // namespace vrdma::matching
