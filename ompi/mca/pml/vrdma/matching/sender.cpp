#include "matching/sender.hpp"

#include <bit>

namespace vrdma::matching {
namespace {

// Through a ring, a longer message is pushed in pieces, so that its two copies overlap.
constexpr std::size_t longest_whole = 4096;
constexpr std::size_t fits_in_cache = std::size_t{1} << 20U;
// A short send that has had no room for this long is copied, so that its caller can go on.
constexpr Millis patience(8);
// Short device messages to one peer whose data is fetched before their turn, in one batch.
constexpr unsigned most_fetched_ahead = 64;

Envelope envelope_of(const Request& send) {
    return {send.context->id, send.context->my_rank, send.tag};
}

bool fits_ring(const Endpoint& to, std::size_t size) {
    return size < std::min(to.peer.ring->capacity(), Settings::longest_pushed);
}

/// `size` is that of the message, or of the whole task.
ShmPath ask_chooser(Endpoint& to, std::string_view name, std::size_t size, bool guesses_ring) {
    const auto key = std::pair(name, std::bit_width(size));
    const ShmPath guess = guesses_ring ? ShmPath::ring : ShmPath::cma;
    return to.choosers.try_emplace(key, size, to.peer.ring->capacity(), guess)
        .first->second.choose(size, std::chrono::steady_clock::now());
}

Copier::Take keep_in(const std::shared_ptr<Fetched>& fetched) {
    return [fetched](Result result, Bytes bytes) {
        *fetched = {result, {bytes.begin(), bytes.end()}};
    };
}

}  // namespace

Sender::Sender(Channel& channel)
    : channel_(channel),
      no_request_limit_(channel.settings.trace
                            ? 0
                            : std::min(channel.settings.eager_limit, channel.settings.max_message) -
                                  sizeof(Synchronous) + 1) {}

[[gnu::flatten]] bool Sender::send_now(Endpoint& to, const Envelope& envelope,
                                       const Payload& payload, bool is_exchange,
                                       Haste haste) noexcept {
    Peer& peer = to.peer;
    if (!may_send_now(to, payload.size) || sizeof(Synchronous) + payload.size > peer.max_message) {
        return false;
    }
    const Bytes data(payload.base, payload.size);
    const std::size_t size = sizeof envelope + data.size();
    const bool is_usual = payload.layout == nullptr && peer.backlog.empty();
    if (is_usual && peer.ring == nullptr) {
        return send_by_lane(to, envelope, data, haste);
    }
    if (is_usual && size > RingLayout::line - RingLayout::word &&
        (data.size() <= longest_whole || is_exchange)) {
        std::byte* room = peer.ring->reserve(size);
        if (room == nullptr) {
            return false;
        }
        peer.ring->fill_long(room, envelope, data);
        peer.ring->commit(tag::eager, size);
        peer.count_message(size);
    } else {
        return write(to, envelope, payload);
    }
    to.credit -= cost_of(data.size());
    return true;
}

[[gnu::noinline]] bool Sender::write(Endpoint& to, const Envelope& envelope,
                                     const Payload& payload) noexcept {
    if (payload.size > longest_whole && rma::Source::can_push(to.peer, payload.size)) {
        push(to, envelope, payload, 0);
        return true;
    }
    if (!channel_.write(to.peer, tag::eager, encode(envelope), payload)) {
        return false;
    }
    to.credit -= cost_of(payload.size);
    return true;
}

bool Sender::gather(Endpoint& to, const Envelope& envelope, const Payload& payload) const noexcept {
    Peer& peer = to.peer;
    if (peer.ring != nullptr || peer.lost || payload.layout != nullptr || channel_.settings.trace ||
        !peer.lane.send(peer, tag::eager, encode(envelope), {payload.base, payload.size},
                        Haste::queued)) {
        return false;
    }
    to.credit -= cost_of(payload.size);
    return true;
}

void Sender::push(Endpoint& to, const Envelope& envelope, const Payload& payload,
                  std::uint64_t send) noexcept {
    const Rts rts{envelope, Offering::pushed, Deferral::none, payload.size, send, 0, {}};
    channel_.post(to.peer, tag::rts, encode(rts));
    channel_.transport.pipeline().push(to.peer, payload);
    to.credit -= cost_with_rts(payload.size);
}

bool Sender::fits_eager_limit(const Payload& payload) const noexcept {
    const Settings& settings = channel_.settings;
    return payload.size + sizeof(Synchronous) <=
           std::min(settings.max_message,
                    payload.device != nullptr ? settings.device_eager_limit : settings.eager_limit);
}

void Sender::start(Endpoint& to, Request& send) noexcept {
    send.first_seen = 0;
    send.is_send = true;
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
    const std::pair stream(std::this_thread::get_id(), send.payload.device);
    const bool is_same_stream = std::exchange(to.last_stream, stream) == stream;
    to.is_hurried = !is_first && (to.is_hurried || !is_same_stream);
    to.pending_since = is_first ? now() : to.pending_since;
    to.pending_sends.push(send);
    ++channel_.counters.backlogged;
    watch(to);
    if (!is_first && !is_same_stream) {
        start_pending(to);
    }
}

void Sender::follow_kernels(const Endpoint& to, Request& send) const noexcept {
    Copier& copier = channel_.transport.copier();
    if (is_eager(to, send.payload) && has_credit(to, send)) {
        const auto fetched = std::make_shared<Fetched>();
        if (copier.read_after_kernels(send.payload, keep_in(fetched))) {
            send.fetched = fetched;
            return;
        }
    }
    copier.follow_kernels(send.payload);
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
    return (to.credit > 0 && (!to.short_only || size <= short_message)) ||
           credit_for(size, send.synchronous) == 0 || send.fetched != nullptr;
}

void Sender::defer(Endpoint& to, Request& send, Deferral deferral) noexcept {
    deferral = send.synchronous ? Deferral::none : deferral;
    to.credit -= deferral == Deferral::paid ? cost_with_rts(send.payload.size) : 0;
    send.is_deferred = deferral == Deferral::unpaid;
    deferred_ += send.is_deferred ? 1 : 0;
    send_rts(to, send, send.payload.device != nullptr, deferral);
}

void Sender::say_stalled(Endpoint& to) noexcept {
    if (!std::exchange(to.said_stalled, true)) {
        channel_.post(to.peer, tag::stalled, {});
    }
}

bool Sender::is_eager(const Endpoint& to, const Payload& payload) const noexcept {
    return fits_eager_limit(payload) && payload.size + sizeof(Synchronous) <= to.peer.max_message;
}

bool Sender::may_push(Endpoint& to, std::size_t size) noexcept {
    return cost_with_rts(size) <= to.credit && !to.short_only &&
           rma::Source::can_push(to.peer, size);
}

std::optional<ShmPath> Sender::fixed_path() const noexcept {
    // Ranks that take turns on a core cannot overlap the ring's two copies, and their pace says
    // more of the scheduler than of the path.
    const Settings& settings = channel_.settings;
    return settings.shares_cores && !settings.shm_path ? ShmPath::cma : settings.shm_path;
}

ShmPath Sender::choose_path(Endpoint& to, Task& task, std::size_t size) const noexcept {
    if (!task.path) {
        task.path = fixed_path();
    }
    // On AMD's processors the ring is the faster path for a reduction, and trials would only cost.
    if (!task.path) {
        task.path = is_amd && task.is_reduction ? ShmPath::ring
                                                : ask_chooser(to, task.name(), task.bulk,
                                                              is_amd || size <= fits_in_cache / 4);
    }
    return *task.path;
}

ShmPath Sender::choose_path(Endpoint& to, const Request& send) noexcept {
    const std::size_t size = send.payload.size;
    if (send.task != nullptr) {
        return choose_path(to, *send.task, size);
    }
    if (const auto path = fixed_path()) {
        return *path;
    }
    // In a burst the copies of different messages overlap, and one copy of each is the least work.
    if (!send.blocking) {
        watch(to);
        if (std::exchange(to.in_burst, true)) {
            return ShmPath::cma;
        }
    }
    // The ring's two copies overlap only if one rank sends. Otherwise they must share the cache,
    // except with our own copy loops for AMD's processors.
    const bool is_one_way = send.context->posted.empty();
    const bool suits_cache = size <= fits_in_cache / (is_one_way || is_amd ? 1 : 8);
    return ask_chooser(to, {}, size, suits_cache && (send.blocking || fits_ring(to, size)));
}

bool Sender::push_now(Endpoint& to, const Envelope& envelope, const Payload& payload,
                      Task& task) noexcept {
    if (to.peer.ring == nullptr || !to.pending_sends.empty() || is_eager(to, payload) ||
        (payload.layout == nullptr && channel_.settings.gets &&
         choose_path(to, task, payload.size) != ShmPath::ring) ||
        !may_push(to, payload.size)) {
        return false;
    }
    push(to, envelope, payload, 0);
    return true;
}

void Sender::send_long(Endpoint& to, Request& send) noexcept {
    const Settings& settings = channel_.settings;
    const Payload& payload = send.payload;
    bool readable = payload.device != nullptr || (payload.layout == nullptr && settings.gets);
    if (payload.device == nullptr && to.peer.ring != nullptr &&
        (!readable || choose_path(to, send) == ShmPath::ring)) {
        if (may_push(to, payload.size)) {
            // A collective's receive is sure to be posted, so its send need not wait for the match.
            push(to, envelope_of(send), payload, send.task != nullptr ? 0 : track(to, send).id);
            if (send.task != nullptr) {
                channel_.finish(send, Outcome::done);
            }
            return;
        }
        // A nonblocking send stays readable, so that it takes no time from a sender that computes.
        // If it is too long ever to be pushed, the background thread may stream it instead.
        const bool may_stream = settings.background_progress && !fits_ring(to, payload.size);
        readable = readable && !send.blocking && !may_stream && !settings.shm_path;
    }
    send_rts(to, send, readable, Deferral::none);
}

Result Sender::fetch(Request& send) const noexcept {
    Copier& copier = channel_.transport.copier();
    if (send.fetched != nullptr) {
        copier.poll_kernels(send.payload);
        return send.fetched->result;
    }
    const Result state = copier.readiness(send.payload);
    if (state != Result::done) {
        return state;
    }
    const auto fetched = std::make_shared<Fetched>();
    if (copier.read(send.payload, 0, send.payload.size, keep_in(fetched))) {
        send.fetched = fetched;
    }
    return Result::pending;
}

bool Sender::send_eager(Endpoint& to, Request& send) noexcept {
    Payload payload = send.payload;
    if (payload.device != nullptr) {
        const Result state = fetch(send);
        if (state == Result::failed) {
            channel_.finish(send, Outcome::failed);
            return true;
        }
        // Its kernel may itself wait for the peer, which may need a later message first. So its
        // envelope goes ahead of its data.
        if ((send.fetched == nullptr || send.payload.kernels != nullptr) &&
            state == Result::pending && send.is_linked() && to.is_hurried) {
            defer(to, send, Deferral::paid);
            return true;
        }
        if (state == Result::pending) {
            return false;
        }
        payload = {send.fetched->bytes.data(), payload.size};
    }
    if (send.synchronous) {
        const Synchronous header{envelope_of(send), track(to, send).id};
        channel_.post(to.peer, tag::synchronous, encode(header), payload);
        to.credit -= credit_for(payload.size, true);
        send.fetched.reset();
        return true;
    }
    if (send.fetched != nullptr || !to.peer.backlog.empty() ||
        (send.is_linked() && now() - to.pending_since >= patience)) {
        channel_.post(to.peer, tag::eager, encode(envelope_of(send)), payload);
        to.credit -= cost_of(payload.size);
    } else if (const bool is_queued = send.is_linked() && to.pending_sends.after(send) != nullptr;
               !(is_queued && gather(to, envelope_of(send), payload)) &&
               !write(to, envelope_of(send), payload)) {
        return false;
    }
    channel_.finish(send, Outcome::done);
    return true;
}

void Sender::send_rts(Endpoint& to, Request& send, bool readable, Deferral deferral) noexcept {
    Transport& transport = channel_.transport;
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

bool Sender::on_fin(Endpoint& from, const Fin& fin) noexcept {
    Outgoing* outgoing = outgoing_.find(fin.send);
    if (outgoing == nullptr || outgoing->endpoint != &from) {
        return false;
    }
    end(*outgoing, fin.revoked != 0 ? Outcome::revoked : Outcome::done);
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
         ahead < most_fetched_ahead && send != nullptr && send->fetched != nullptr; ++ahead) {
        send = to.pending_sends.after(*send);
        if (send != nullptr && send->payload.device != nullptr && is_eager(to, send->payload) &&
            has_credit(to, *send)) {
            fetch(*send);
        }
    }
    return count;
}

int Sender::progress() noexcept {
    int count = 0;
    std::erase_if(sending_, [&](Endpoint* to) {
        assert(to->sending);  // so watch() leaves the list alone
        count += start_pending(*to);
        to->in_burst = false;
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
