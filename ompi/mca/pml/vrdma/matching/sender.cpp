#include "matching/sender.hpp"

#include <bit>

namespace vrdma::matching {
namespace {

// Through a ring, the receiver copies one piece out while the sender copies the next one in.
constexpr std::size_t least_piece = 4096;
constexpr std::size_t piece_count = 4;
constexpr std::size_t fits_in_cache = std::size_t{1} << 20U;
// A short send that has had no room for this long is copied, so that its caller can go on.
constexpr Millis patience(8);
// Short device messages to one peer whose data is fetched before their turn, in one batch.
constexpr unsigned most_fetched_ahead = 64;

Envelope envelope_of(const Request& send) {
    return {send.context->id, send.context->my_rank, send.tag};
}

}  // namespace

Sender::Sender(Channel& channel)
    : channel_(channel),
      no_request_limit_(channel.settings.trace
                            ? 0
                            : std::min(channel.settings.eager_limit, channel.settings.max_message) -
                                  sizeof(Head) + 1) {}

bool Sender::send_now(Endpoint& to, const Envelope& envelope, Bytes data) noexcept {
    if (!may_send_now(to, data.size())) {
        return false;
    }
    const Payload payload{const_cast<std::byte*>(data.data()), data.size()};
    const Piece piece = next_piece(to, payload, 0, data.size());
    if (piece.size < data.size() || !channel_.write(to.peer, tag::eager, encode(envelope), piece)) {
        return false;
    }
    to.credit -= cost_of(data.size());
    return true;
}

bool Sender::fits_eager_limit(const Payload& payload) const noexcept {
    const Settings& settings = channel_.settings;
    return payload.size + sizeof(Head) <=
           std::min(settings.max_message,
                    payload.on_device ? settings.device_eager_limit : settings.eager_limit);
}

Piece Sender::next_piece(const Endpoint& to, const Payload& payload, std::size_t offset,
                         std::size_t end) noexcept {
    constexpr std::size_t line = RingLayout::line;
    std::size_t most = to.peer.max_message - sizeof(Head);
    if (to.peer.ring != nullptr && !payload.on_device) {
        most = std::min(most, std::max(least_piece, end / piece_count));
    }
    return {payload, offset, end - offset <= most ? end - offset : most / line * line};
}

void Sender::start(Endpoint& to, Request& send) noexcept {
    send.sent = 0;
    send.first_seen = 0;
    send.is_send = true;
    if (to.peer.lost) {
        channel_.fail(send, to.peer);
    } else if (!to.pending_sends.empty() || !advance(to, send)) {
        if (send.payload.cuda() != nullptr && !to.pending_sends.empty() && has_credit(to, send) &&
            is_eager(to, send.payload) && to.fetched_ahead++ < most_fetched_ahead) {
            channel_.copier.fetch(send);
        }
        to.pending_since = to.pending_sends.empty() ? now() : to.pending_since;
        to.pending_sends.push(send);
        ++channel_.counters.backlogged;
        watch(to);
    }
}

bool Sender::advance(Endpoint& to, Request& send) noexcept {
    if (send.sent > 0) {
        return send_pieces(to, send);
    }
    if (!is_eager(to, send.payload)) {
        return send_long(to, send);
    }
    if (has_credit(to, send)) {
        return send_eager(to, send);
    }
    defer(to, send, Deferral::unpaid);
    return true;
}

bool Sender::has_credit(const Endpoint& to, const Request& send) noexcept {
    const std::size_t size = send.payload.size;
    const DeviceData* data = send.payload.cuda();
    // Device data whose copy to the host began while there was credit goes in any case.
    return (to.credit > 0 && (!to.short_only || size <= short_message)) ||
           credit_for(size, send.synchronous) == 0 ||
           (data != nullptr && (data->pieces > 0 || data->fetched != nullptr));
}

void Sender::defer(Endpoint& to, Request& send, Deferral deferral) noexcept {
    deferral = send.synchronous ? Deferral::none : deferral;
    to.credit -= deferral == Deferral::paid ? cost_of(send.payload.size) : 0;
    send.is_deferred = deferral == Deferral::unpaid;
    deferred_ += send.is_deferred ? 1 : 0;
    send_rts(to, send, send.payload.cuda() != nullptr, deferral);
}

void Sender::say_stalled(Endpoint& to) noexcept {
    if (!std::exchange(to.said_stalled, true)) {
        channel_.post(to.peer, tag::stalled, {});
    }
}

void Sender::note_answer(Outgoing& outgoing) noexcept {
    if (std::exchange(outgoing.request->is_deferred, false)) {
        --deferred_;
        outgoing.endpoint->said_stalled = false;
    }
}

bool Sender::is_eager(const Endpoint& to, const Payload& payload) const noexcept {
    return fits_eager_limit(payload) && payload.size + sizeof(Head) <= to.peer.max_message;
}

/// The kernel that a short device message waits for may itself wait for the peer, which may need a
/// later message first. Such a send is deferred, so that its envelope goes ahead of its data.
bool Sender::may_hold_up_others(Endpoint& to, const Request& send) noexcept {
    if (!send.is_linked() || now() - to.pending_since < patience) {
        return false;
    }
    for (const Request* later = to.pending_sends.after(send); later != nullptr;
         later = to.pending_sends.after(*later)) {
        if (const DeviceData* data = later->payload.cuda();
            data == nullptr || data->kernel_event == nullptr) {
            return true;
        }
    }
    return false;
}

ShmPath Sender::choose_path(Endpoint& to, const Request& send) noexcept {
    if (channel_.settings.shm_path) {
        return *channel_.settings.shm_path;
    }
    // In a burst the copies of different messages overlap, and one copy of each is the least work.
    if (!send.blocking) {
        watch(to);
        if (std::exchange(to.in_burst, true)) {
            return ShmPath::cma;
        }
    }
    const std::size_t size = send.payload.size;
    // The ring's two copies pay only while they overlap, which they do not if both ranks send.
    const bool one_way = send.context->posted.empty();
    const ShmPath guess = one_way && size <= fits_in_cache ? ShmPath::ring : ShmPath::cma;
    const auto [chooser, is_new] =
        to.choosers.try_emplace(std::bit_width(size), size, to.peer.ring->capacity(), guess);
    return chooser->second.choose(size, std::chrono::steady_clock::now());
}

bool Sender::send_long(Endpoint& to, Request& send) noexcept {
    const Settings& settings = channel_.settings;
    const Payload& payload = send.payload;
    bool readable = payload.cuda() != nullptr || (payload.data != nullptr && settings.gets);
    if (readable && !payload.on_device && to.peer.ring != nullptr &&
        choose_path(to, send) == ShmPath::ring) {
        const std::size_t with_headers = payload.size + payload.size / 16;
        if (payload.size <= Head::max_size && cost_of(payload.size) <= to.credit &&
            !to.short_only && to.peer.backlog.empty() && to.peer.ring->has_room(with_headers)) {
            to.in_pieces = &track(to, send);
            return send_pieces(to, send);
        }
        // A nonblocking send stays readable, as a push would stall while the sender computes.
        readable = !send.blocking && !settings.shm_path;
    }
    send_rts(to, send, readable, Deferral::none);
    return true;
}

bool Sender::send_eager(Endpoint& to, Request& send) noexcept {
    Payload payload = send.payload;
    if (payload.cuda() != nullptr) {
        payload = {const_cast<std::byte*>(channel_.copier.fetch(send)), payload.size, nullptr,
                   false};
        if (payload.data == nullptr) {
            const bool defers = may_hold_up_others(to, send) && channel_.copier.cancel_fetch(send);
            if (defers) {
                defer(to, send, Deferral::paid);
            }
            return defers;
        }
        if (send.payload.cuda()->failed) {
            channel_.finish(send, Outcome::failed);
            return true;
        }
    }
    const bool may_copy = send.synchronous || send.payload.on_device || !to.peer.backlog.empty() ||
                          (send.is_linked() && now() - to.pending_since >= patience);
    if (!may_copy) {
        return send_pieces(to, send);
    }
    to.credit -= credit_for(payload.size, send.synchronous);
    if (send.synchronous) {
        const Head head{envelope_of(send), static_cast<std::uint32_t>(payload.size),
                        track(to, send).id};
        channel_.post(to.peer, tag::head, encode(head), payload);
    } else {
        channel_.post(to.peer, tag::eager, encode(envelope_of(send)), payload);
        channel_.finish(send, Outcome::done);
    }
    return true;
}

bool Sender::send_pieces(Endpoint& to, Request& send) noexcept {
    const Payload& payload = send.payload;
    if (send.sent == 0) {
        const Head head{envelope_of(send), static_cast<std::uint32_t>(payload.size),
                        to.in_pieces != nullptr ? to.in_pieces->id : 0};
        const Piece piece = next_piece(to, payload, 0, payload.size);
        const auto sent = piece.size == payload.size && head.send == 0
                              ? channel_.write(to.peer, tag::eager, encode(head.envelope), piece)
                              : channel_.write(to.peer, tag::head, encode(head), piece);
        assert(sent || head.send == 0);  // send_long() has seen room for it
        if (!sent) {
            return false;
        }
        assert(*sent > 0 || payload.size == 0);
        send.sent = *sent;
        to.credit -= cost_of(payload.size);
    }
    while (send.sent < payload.size) {
        const auto sent = channel_.write(to.peer, tag::tail, {},
                                         next_piece(to, payload, send.sent, payload.size));
        if (!sent) {
            return false;
        }
        send.sent += *sent;
    }
    Outgoing* outgoing = std::exchange(to.in_pieces, nullptr);
    if (outgoing == nullptr) {
        channel_.finish(send, Outcome::done);
    } else if (outgoing->early_fin) {
        end(*outgoing, *outgoing->early_fin);
    }
    return true;
}

void Sender::send_rts(Endpoint& to, Request& send, bool readable, Deferral deferral) noexcept {
    const Payload& payload = send.payload;
    Outgoing& outgoing = track(to, send);
    outgoing.is_announced = true;
    Rts rts{envelope_of(send), 0, deferral, payload.size, outgoing.id, 0, {}};
    if (readable) {
        outgoing.memory =
            &channel_.register_buffer(to.peer, payload, payload.size, Access::remote_read);
        rts.readable = 1;
        rts.address = to_wire(outgoing.memory->base);
        rts.handle = outgoing.memory->handle;
    }
    channel_.post(to.peer, tag::rts, encode(rts));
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
    if (outgoing.is_linked()) {
        outgoing.unlink();
    }
    note_answer(outgoing);
    --outgoing.endpoint->outgoing;
    channel_.finish(*outgoing.request, outcome);
    outgoing_.remove(outgoing);
}

void Sender::watch(Endpoint& endpoint) noexcept {
    if (!std::exchange(endpoint.sending, true)) {
        sending_.push_back(&endpoint);
    }
    channel_.wake();
}

bool Sender::on_cts(Endpoint& from, const Cts& cts) noexcept {
    Outgoing* outgoing = outgoing_.find(cts.send);
    if (outgoing == nullptr || outgoing->endpoint != &from || !outgoing->is_announced ||
        outgoing->is_linked() || cts.size == 0 || cts.size > outgoing->request->payload.size) {
        return false;
    }
    note_answer(*outgoing);
    outgoing->asked = cts.size;
    from.pushing.push(*outgoing);
    watch(from);
    return true;
}

bool Sender::on_fin(Endpoint& from, const Fin& fin) noexcept {
    Outgoing* outgoing = outgoing_.find(fin.send);
    if (outgoing == nullptr || outgoing->endpoint != &from || outgoing->is_linked()) {
        return false;
    }
    const Outcome outcome = fin.revoked != 0 ? Outcome::revoked : Outcome::done;
    if (outgoing == from.in_pieces) {
        outgoing->early_fin = outcome;
    } else {
        end(*outgoing, outcome);
    }
    return true;
}

bool Sender::on_credit_return(Endpoint& from, const CreditReturn& credit_return) const noexcept {
    from.short_only = credit_return.short_only != 0;
    from.no_request_limit =
        from.short_only ? std::min(no_request_limit_, short_message + 1) : no_request_limit_;
    return credit_return.bytes <= INT64_MAX &&
           !__builtin_add_overflow(from.credit, credit_return.bytes, &from.credit);
}

int Sender::start_pending(Endpoint& to) noexcept {
    int count = 0;
    for (Request* send = to.pending_sends.front(); send != nullptr;
         send = to.pending_sends.front()) {
        const std::size_t sent = send->sent;
        if (!advance(to, *send)) {
            count += send->sent != sent ? 1 : 0;
            break;
        }
        send->unlink();
        ++count;
    }
    if (count > 0) {
        to.pending_since = now();
        to.fetched_ahead = 0;
    }
    return count;
}

int Sender::push(Endpoint& to) noexcept {
    // Between bursts, what the peer is pushing to us gets its turn.
    constexpr int burst = 16;
    int count = 0;
    for (; count < burst && !to.pushing.empty(); ++count) {
        Outgoing& outgoing = *to.pushing.front();
        const Payload& payload = outgoing.request->payload;
        // A packer stops only between elements, so a receive that is too short may be sent more.
        const std::size_t until = payload.packer != nullptr ? payload.size : outgoing.asked;
        const auto sent =
            channel_.write(to.peer, tag::data, {}, next_piece(to, payload, outgoing.pushed, until));
        if (!sent) {
            break;
        }
        outgoing.pushed += *sent;
        if (outgoing.pushed >= outgoing.asked) {
            end(outgoing, Outcome::done);
        }
    }
    return count;
}

int Sender::progress() noexcept {
    int count = 0;
    std::erase_if(sending_, [&](Endpoint* to) {
        assert(to->sending);  // so watch() leaves the list alone
        count += start_pending(*to);
        count += push(*to);
        to->in_burst = false;
        to->sending = !to->pending_sends.empty() || !to->pushing.empty();
        return !to->sending;
    });
    return count;
}

void Sender::abandon(Endpoint& endpoint) noexcept {
    if (endpoint.pending_sends.empty() && endpoint.outgoing == 0) {
        return;
    }
    channel_.transport.report_loss(endpoint.peer);
    if (std::exchange(endpoint.in_pieces, nullptr) != nullptr) {
        endpoint.pending_sends.front()->unlink();  // it ends with its Outgoing
    }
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
        if (send.context == &context && send.sent == 0) {
            send.unlink();
            channel_.finish(send, Outcome::revoked);
        }
    }
}

}  // namespace vrdma::matching
