#include "matching/receiver.hpp"

namespace vrdma::matching {
namespace {

bool takes_pieces(const Request& receive, std::size_t size) {
    return receive.payload.device == nullptr && receive.status.size == size;
}

}  // namespace

Message::Owner Receiver::make(Endpoint& from, Tag kind, const Envelope& envelope,
                              std::size_t size) noexcept {
    const std::size_t length = kind == tag::rts ? sizeof(Announcement) : size;
    Message::Owner message =
        Message::make(from, kind, envelope, size, length, spares_.take(length));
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
    if (Assembly& assembly = message->from->assembly; assembly.message == message.get()) {
        assembly.message = nullptr;
    }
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
    if (!message->is_whole) {
        channel_.follow_kernels(receive);
        adopt_assembly(receive, std::move(message), debt.credit);
        return;
    }
    if (message->kind != tag::rts && receive.follows_kernels() &&
        rendezvous_.deliver_after_kernels(receive, message->bytes(), debt)) [[unlikely]] {
        return;
    }
    channel_.follow_kernels(receive);
    if (message->kind != tag::rts) {
        rendezvous_.deliver(receive, message->bytes(), debt);
        spares_.keep(std::move(message));
    } else if (Prefetch* prefetch = message->announcement().prefetch) {
        rendezvous_.hand_over(*prefetch, &receive, debt);
    } else {
        rendezvous_.start(receive, message->announcement().rts, debt,
                          !receive.blocking && channel_.settings.background_progress);
    }
}

[[gnu::flatten]] void Receiver::keep_eager(Endpoint& from, Context& context, Envelope envelope,
                                           Bytes data, std::uint64_t send) noexcept {
    Message::Owner message = make(from, tag::eager, envelope, data.size());
    message->send = send;
    copy_bytes(message->bytes().data(), data);
    keep(context, std::move(message));
}

Message::Owner Receiver::expect(Endpoint& from, const Pushed& pushed, std::size_t head) noexcept {
    Message::Owner message = make(from, tag::eager, pushed.envelope, pushed.size);
    message->send = pushed.send;
    message->is_whole = false;
    from.assembly = {nullptr, message.get(), nullptr, pushed.size, pushed.size, 0, head};
    return message;
}

bool Receiver::on_pushed(Endpoint& from, Context& context, Bytes message) noexcept {
    const auto head = decode_front<Pushed>(message);
    Assembly& assembly = from.assembly;
    if (!head || assembly.left > 0 || head->size == 0 ||
        head->size > channel_.settings.slab_size()) {
        return false;
    }
    if (Request* receive = take_posted(from, context, head->envelope, head->size, head->send)) {
        assembly = {receive,    nullptr,    nullptr,
                    head->size, head->size, credit_for(head->size, head->send != 0)};
        if (!takes_pieces(*receive, head->size)) {
            assembly.owner =
                Message::make(from, tag::eager, head->envelope, head->size, head->size);
            assembly.message = assembly.owner.get();
        }
    } else {
        keep(context, expect(from, *head));
    }
    return on_piece(from, message.subspan(sizeof(Pushed)));
}

/// Only the pieces that have come so far are copied twice.
void Receiver::adopt_assembly(Request& receive, Message::Owner message,
                              std::int64_t credit) noexcept {
    Endpoint& from = *message->from;
    Assembly& assembly = from.assembly;
    if (assembly.message != message.get()) {
        channel_.fail(receive, from.peer);
        return;
    }
    assembly.receive = &receive;
    assembly.credit = credit;
    if (takes_pieces(receive, assembly.size)) {
        receive.take(0, message->bytes().first(assembly.size - assembly.left));
        assembly.message = nullptr;
        spares_.keep(std::move(message));
    } else {
        assembly.owner = std::move(message);
    }
}

bool Receiver::on_piece(Endpoint& from, Bytes piece) noexcept {
    Assembly& assembly = from.assembly;
    if (piece.empty() || piece.size() > assembly.left) {
        return false;
    }
    const std::size_t offset = assembly.size - assembly.left;
    if (assembly.message != nullptr) {
        Payload::of(assembly.message->bytes()).unpack(offset, piece);
    } else if (assembly.receive != nullptr) {
        assembly.receive->take(offset, piece);
    }
    assembly.left -= piece.size();
    if (assembly.left == 0) {
        end_assembly(from);
    }
    return true;
}

void Receiver::end_assembly(Endpoint& from) noexcept {
    Assembly assembly = std::exchange(from.assembly, {});
    if (assembly.size > channel_.settings.max_message) {
        from.peer.lane.counters[TransferPath::pushed].add(assembly.size);
    }
    if (assembly.owner) {
        rendezvous_.deliver(*assembly.receive, assembly.owner->bytes(), {&from, assembly.credit});
    } else if (assembly.receive != nullptr) {
        rendezvous_.end(*assembly.receive, Result::done, {&from, assembly.credit});
    } else if (assembly.message != nullptr) {
        assembly.message->is_whole = true;
    }
}

void Receiver::abandon(Endpoint& from) noexcept {
    const Assembly assembly = std::exchange(from.assembly, {});

    if (assembly.receive != nullptr) {
        channel_.fail(*assembly.receive, from.peer);
    }
}

bool Receiver::on_rts(Endpoint& from, Context& context, Bytes message) noexcept {
    if (message.size() != sizeof(Rts)) {
        return false;
    }
    const auto rts = load<Rts>(message);
    if (rts.deferral != Deferral::none && rts.size > channel_.settings.slab_size()) {
        return false;
    }
    const bool is_paid = rts.deferral == Deferral::paid;
    const bool is_unpaid = !is_paid && rts.deferral != Deferral::none;
    if (Request* receive = take_posted(from, context, rts.envelope, rts.size, 0)) {
        // More credit would only pile up data behind the receive's kernels.
        if (is_unpaid && channel_.transport.copier().behind_kernels() == 0) {
            credits_.on_deferred_match(from, rts);
        }
        rendezvous_.start(*receive, rts, {&from, is_paid ? cost_with_rts(rts.size) : 0}, false);
        return true;
    }
    Message::Owner kept = make(from, tag::rts, rts.envelope, rts.size);
    auto* announcement = new (kept->bytes().data()) Announcement{{}, rts};

    if (is_paid) {
        rendezvous_.prefetch(from, *announcement);
    }
    if (keep(context, std::move(kept)) && is_unpaid) {
        credits_.on_deferred(from, *announcement);
    }
    return true;
}

}  // namespace vrdma::matching
