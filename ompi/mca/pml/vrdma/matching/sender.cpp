#include "matching/sender.hpp"

#include <bit>

namespace vrdma::matching {
namespace {

// A short send that has had no room for this long is copied, so that its caller can go on.
constexpr Millis patience(8);
// Short device messages to one peer whose data is read back before their turn, in one batch.
constexpr unsigned most_read_ahead = 64;

Envelope envelope_of(const Request& send) {
    return {send.context->id, send.context->my_rank, send.tag};
}

bool has_room_for_pieces(Peer& peer, std::size_t size) {
    const std::size_t piece = peer.piece_size(sizeof(Pushed), size);
    return peer.backlog.empty() && !peer.lost &&
           peer.lane.has_room_for(peer, (size + piece - 1) / piece, sizeof(Pushed) + piece);
}

bool can_take_pieces(Endpoint& to, std::size_t size) {
    return cost_of(size) <= to.credit && !to.short_only && has_room_for_pieces(to.peer, size);
}

bool may_push(Endpoint& to, const Payload& payload) {
    return to.protocols.row_for(payload).way_for(payload.size) == Way::pushed &&
           can_take_pieces(to, payload.size);
}

/// Cores that share a cache gain nothing from a read.
bool asks_chooser(const Endpoint& to, const Payload& payload) {
    return payload.size > PathChooser::longest_not_read &&
           to.protocols.row_for(payload).asks_chooser && to.peer.port.is_far();
}

}  // namespace

bool Sender::pass_short(Peer& peer, Envelope envelope, Bytes data, Haste haste) const noexcept {
    return !traces_ && Outbox::write(peer, tag::eager, encode(envelope), Payload::of(data), haste);
}

bool Sender::pass_to_lane(Endpoint& to, const Synchronous& head, const Payload& data,
                          Manner manner) const noexcept {
    Peer& peer = to.peer;
    if (sizeof head + data.size > peer.max_message ||
        (data.size > processor.shortest_piece && !manner.is_exchange &&
         has_room_for_pieces(peer, data.size))) {
        push(std::array{&to}, head, data);
        return true;
    }
    const Tag tag = head.send != 0 ? tag::synchronous : tag::eager;
    const Bytes header = head.send != 0 ? encode(head) : encode(head.envelope);
    if (manner.must_go) {
        channel_.post(peer, tag, header, data);
    }
    return manner.must_go || channel_.write(peer, tag, header, data, manner.haste);
}

bool Sender::is_better_read(const Endpoint& to, const Payload& payload,
                            Manner manner) const noexcept {
    if (payload.size <= PathChooser::longest_not_read) {
        return false;
    }
    // On a shared core a push spares its sender a turn. But what it pushes to many peers has left
    // the cache by their turns, and the second copy then costs more.
    return channel_.transport.services().is_core_wanted
               ? to.protocols.row_for(payload).reads_on_shared_core && !manner.has_one_destination
               : asks_chooser(to, payload) && to.chooser.reads(payload.size);
}

void Sender::note_long(Endpoint& to, const Payload& payload) const noexcept {
    if (asks_chooser(to, payload) && !channel_.transport.services().is_core_wanted) {
        to.chooser.note(payload.size, Clock::now(), to.outgoing == 0);
    }
}

bool Sender::push_now(Endpoint& to, Envelope envelope, const Payload& payload,
                      Manner manner) const noexcept {
    if (is_better_read(to, payload, manner) || !may_push(to, payload)) {
        return false;
    }
    note_long(to, payload);
    return write(to, envelope, payload, 0, manner);
}

bool Sender::may_share(Endpoint& to, std::size_t size) const noexcept {
    return !traces_ && to.pending_sends.empty() && size <= Settings::longest_pushed &&
           to.peer.max_message == channel_.settings.max_message && can_take_pieces(to, size);
}

void Sender::push(std::span<Endpoint* const> readers, const Synchronous& first,
                  const Payload& data) const noexcept {
    const Pushed pushed{first.envelope, first.send, data.size};
    const std::size_t piece = readers.front()->peer.piece_size(sizeof pushed, data.size);
    for (std::size_t offset = 0; offset < data.size; offset += piece) {
        const Tag tag = offset == 0 ? tag::pushed : tag::piece;
        const Bytes head = offset == 0 ? encode(pushed) : Bytes();
        const Payload part = data.part(offset, std::min(piece, data.size - offset));
        bool is_in_lane = false;
        for (Endpoint* to : readers) {
            is_in_lane = (is_in_lane && Outbox::repeat(to->peer, tag, head.size() + part.size)) ||
                         channel_.write(to->peer, tag, head, part);
            if (!is_in_lane) {
                channel_.post(to->peer, tag, head, part);
            }
        }
    }
}

void Sender::start(Endpoint& to, Request& send) noexcept {
    send.first_seen = 0;
    if (to.peer.lost) {
        channel_.fail(send, to.peer);
        return;
    }
    if (send.follows_kernels()) [[unlikely]] {
        follow_kernels(to, send);
    }
    const bool is_first = to.pending_sends.empty();
    if (is_first && advance(to, send)) {
        return;
    }
    const std::tuple stream(std::this_thread::get_id(), send.payload.device, send.payload.stream);
    const bool is_same_stream = std::exchange(to.last_stream, stream) == stream;
    to.is_hurried = !is_first && (to.is_hurried || !is_same_stream);
    to.pending_since = is_first ? now() : to.pending_since;
    to.pending_sends.push(send);
    ++channel_.counters.backlogged;
    if (!std::exchange(to.sending, true)) {
        sending_.push_back(&to);
    }
    channel_.wake();
    if (!is_first && !is_same_stream) {
        start_pending(to);
    }
}

void Sender::follow_kernels(const Endpoint& to, Request& send) const noexcept {
    Copier& copier = channel_.transport.copier();
    if (!is_eager(to, send.payload) || !has_credit(to, send) ||
        !send.readback.begin_after_kernels(copier, send.payload)) {
        copier.follow_kernels(send.payload);
    }
}

/// An Rts that goes while kernels may be running costs its receiver an Inquiry. Most often none
/// is, and the GPU says so within microseconds.
bool Sender::holds_rts(Endpoint& to, Request& send) const noexcept {
    const Settings& settings = channel_.settings;
    const bool may_go_direct =
        send.payload.layout == nullptr &&
        (to.peer.lane.traits.is_local ? settings.cuda_ipc : settings.cuda_gdr);
    if (!may_go_direct ||
        channel_.transport.copier().poll_kernels(send.payload) != Result::pending) {
        return false;
    }
    to.is_hurried = send.is_linked() && (to.is_hurried || now() - to.pending_since >= patience);
    return !to.is_hurried;
}

bool Sender::advance(Endpoint& to, Request& send) noexcept {
    if (!is_eager(to, send.payload)) {
        if (send.payload.kernels != nullptr && holds_rts(to, send)) [[unlikely]] {
            return false;
        }
        send_long(to, send);
    } else if (!has_credit(to, send)) {
        defer(to, send, Deferral::unpaid);
    } else {
        return send_eager(to, send);
    }
    return true;
}

bool Sender::has_credit(const Endpoint& to, const Request& send) noexcept {
    const std::size_t size = send.payload.size;
    // Device data whose copy to the host began while there was credit goes in any case.
    return has_credit(to, size) || credit_for(size, send.synchronous) == 0 ||
           send.readback.has_begun();
}

void Sender::defer(Endpoint& to, Request& send, Deferral deferral) noexcept {
    deferral = send.synchronous ? Deferral::none : deferral;
    to.credit -= deferral == Deferral::paid ? cost_with_rts(send.payload.size) : 0;
    send.is_deferred = deferral == Deferral::unpaid;
    deferred_ += send.is_deferred ? 1 : 0;
    send_rts(to, send, send.payload.device != nullptr ? Way::read : Way::streamed, deferral);
}

void Sender::say_stalled(Endpoint& to) noexcept {
    if (!std::exchange(to.said_stalled, true)) {
        channel_.post(to.peer, tag::stalled, {});
    }
}

void Sender::send_long(Endpoint& to, Request& send) noexcept {
    const Protocols::Row& row = to.protocols.row_for(send.payload);
    const Way way = row.way_for(send.payload.size);
    const bool is_task = send.task != nullptr;
    // In a burst the copies of different messages overlap, and one copy of each is the least work.
    // But in an exchange both ranks are busy, and two plain copies cost less than the kernel's one.
    // If its receives are posted late, a third copy is needed, which pays only while it is short.
    const bool is_exchange =
        to.named_receives > 0 ||
        (to.exchanges_expected > 0 && send.payload.size <= PathChooser::longest_not_read);
    const bool is_in_burst = !send.blocking && !is_task && to.outgoing > 0 && !is_exchange &&
                             row.unattended == Way::read;
    if (is_in_burst) {
        send_rts(to, send, row.unattended, Deferral::none);
        return;
    }
    const bool reads = is_better_read(to, send.payload);
    const bool pushes = !reads && may_push(to, send.payload);
    // The background thread can stream for a sender that has left MPI, but a push that found no
    // room is short enough to be left to the receiver.
    const bool is_attended =
        !reads && (send.blocking || (channel_.settings.background_progress && way != Way::pushed));
    note_long(to, send.payload);
    if (!pushes) {
        send_rts(to, send, is_attended ? row.longer : row.unattended, Deferral::none);
        return;
    }
    write(to, envelope_of(send), send.payload, is_task ? 0 : track(to, send).id, {});
    if (is_task) {
        channel_.finish(send, Outcome::done);
    }
}

Result Sender::read_back(Request& send) const noexcept {
    return send.readback.poll(channel_.transport.copier(), send.payload, 0, send.payload.size);
}

bool Sender::send_eager(Endpoint& to, Request& send) noexcept {
    Payload data = send.payload;
    if (data.device != nullptr) [[unlikely]] {
        const Result state = read_back(send);
        if (state == Result::failed) {
            channel_.finish(send, Outcome::failed);
            return true;
        }
        // Its kernel may itself wait for the peer, which may need a later message first. So its
        // envelope goes ahead of its data.
        if ((!send.readback.has_begun() || send.payload.kernels != nullptr) &&
            state == Result::pending && send.is_linked() && to.is_hurried) {
            defer(to, send, Deferral::paid);
            return true;
        }
        if (state == Result::pending) {
            return false;
        }
        data = *send.readback.part(0, data.size);
    }
    const bool is_followed = send.is_linked() && to.pending_sends.after(send) != nullptr;
    const Manner manner{.haste = is_followed ? Haste::queued : Haste::at_once,
                        .must_go = send.synchronous || send.readback.has_begun() ||
                                   !to.peer.backlog.empty() ||
                                   (send.is_linked() && now() - to.pending_since >= patience)};
    if (!write(to, envelope_of(send), data, send.synchronous ? track(to, send).id : 0, manner)) {
        return false;
    }
    if (!send.synchronous) {
        channel_.finish(send, Outcome::done);
    }
    return true;
}

void Sender::send_rts(Endpoint& to, Request& send, Way way, Deferral deferral) noexcept {
    const ProtocolFace transport = channel_.transport;
    const bool readable = way == Way::read;
    Outgoing& outgoing = track(to, send);
    Memory& memory =
        transport.register_payload(&to.peer, send.payload, Access::remote_read, readable);
    outgoing.memory = &memory;
    const Rts rts{envelope_of(send), readable ? Offering::readable : Offering::on_request,
                  deferral,          memory.size,
                  outgoing.id,       to_wire(memory.base),
                  memory.handle};
    channel_.post(to.peer, tag::rts, encode(rts));
    transport.pipeline().anticipate(to.peer, memory);
}

Outgoing& Sender::track(Endpoint& to, Request& send) noexcept {
    Outgoing& outgoing = outgoing_.add();
    outgoing.request = &send;
    outgoing.endpoint = &to;
    ++to.outgoing;
    return outgoing;
}

void Sender::end(Outgoing& outgoing, Outcome outcome) noexcept {
    if (outgoing.memory != nullptr) {
        channel_.transport.deregister_memory(*outgoing.memory);
    }
    if (std::exchange(outgoing.request->is_deferred, false)) {
        --deferred_;
        outgoing.endpoint->said_stalled = false;
    }
    if (Endpoint& to = *outgoing.endpoint; --to.outgoing == 0 && to.exchanges_expected > 0) {
        --to.exchanges_expected;
    }
    channel_.finish(*outgoing.request, outcome);
    outgoing_.remove(outgoing);
}

bool Sender::on_fin(Endpoint& from, const Fin& fin) noexcept {
    Outgoing* outgoing = outgoing_.find(fin.send);
    if (outgoing == nullptr || outgoing->endpoint != &from) {
        return false;
    }
    end(*outgoing, fin.revoked != 0 ? Outcome::revoked : Outcome::done);
    return true;
}

bool Sender::on_credit_return(Endpoint& from, const CreditReturn& credit_return) noexcept {
    from.short_only = credit_return.short_only != 0;

    return credit_return.bytes <= INT64_MAX &&
           !__builtin_add_overflow(from.credit, credit_return.bytes, &from.credit);
}

int Sender::start_pending(Endpoint& to) noexcept {
    int count = 0;
    Request* send = to.pending_sends.front();
    for (; send != nullptr && advance(to, *send); send = to.pending_sends.front(), ++count) {
        send->unlink();
    }
    if (count > 0) {
        to.pending_since = now();
        to.peer.lane.end_bursts();
    }
    // The sends behind a device send whose copy has begun join the same batch of copies.
    for (unsigned ahead = 0;
         ahead < most_read_ahead && send != nullptr && send->readback.has_begun(); ++ahead) {
        send = to.pending_sends.after(*send);
        if (send != nullptr && send->payload.device != nullptr && is_eager(to, send->payload) &&
            has_credit(to, *send)) {
            read_back(*send);
        }
    }
    return count;
}

int Sender::progress() noexcept {
    int count = 0;
    std::erase_if(sending_, [&](Endpoint* to) {
        count += start_pending(*to);

        to->sending = !to->pending_sends.empty();
        return !to->sending;
    });
    return count;
}

void Sender::abandon(Endpoint& endpoint) noexcept {
    if (endpoint.pending_sends.empty() && endpoint.outgoing == 0) {
        return;
    }
    channel_.transport.report_loss(endpoint.peer);
    while (Request* send = endpoint.pending_sends.front()) {
        send->unlink();
        channel_.finish(*send, Outcome::failed);
    }
    outgoing_.for_each([&](Outgoing& outgoing) {
        if (outgoing.endpoint == &endpoint) {
            end(outgoing, Outcome::failed);
        }
    });
}

void Sender::revoke(Endpoint& to, const Context& context) noexcept {
    for (Request* next = to.pending_sends.front(); next != nullptr;) {
        Request& send = *std::exchange(next, to.pending_sends.after(*next));
        if (send.context == &context) {
            send.unlink();
            channel_.finish(send, Outcome::revoked);
        }
    }
}

}  // namespace vrdma::matching
