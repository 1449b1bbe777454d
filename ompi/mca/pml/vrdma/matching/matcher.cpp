#include "matching/matcher.hpp"

namespace vrdma::matching {

Matcher::Matcher(Transport& transport, std::size_t job_ranks, const bool& threaded,
                 BlockedOn blocked_on)
    : transport_(transport),
      lock_(transport.lock()),
      threaded_(threaded),
      channel_(transport, *this),
      credits_(channel_, rendezvous_, job_ranks),
      blocked_on_(std::move(blocked_on)) {
    transport.attach(this);
}

Matcher::~Matcher() {
    transport_.stop_background();
    transport_.attach(nullptr);
    for (Endpoint& endpoint : endpoints_) {
        endpoint.peer.endpoint = nullptr;
    }
    channel_.counters.unmatched_bytes = 0;
}

Context& Matcher::open(std::uint32_t index, const std::optional<GlobalName>& name, int my_rank,
                       std::unique_ptr<Group> group) {
    const std::scoped_lock guard(lock_);
    Context& context = name ? contexts_.at(*name) : contexts_.at(index);
    assert(context.group == nullptr);
    context.id = name ? index | Alias::flag : index;
    context.name = name.value_or(GlobalName{});
    context.my_rank = my_rank;
    context.group = std::move(group);
    if (context.revoked) {
        context.group->mark_revoked();
    }
    return context;
}

void Matcher::close(Context& context) noexcept {
    const std::scoped_lock guard(lock_);
    audit_unmatched(context);
    receiver_.drop_unmatched(context);
    contexts_.erase(context);
    if (has_found_mismatch_) {
        transport_.run_completions();
    }
}

Endpoint& Matcher::endpoint_for(Peer& peer) noexcept {
    if (peer.endpoint == nullptr) [[unlikely]] {
        has_lost_a_peer_ = has_lost_a_peer_ || peer.lost;
        // A rank needs no flow control toward itself, and could not give itself more credit while
        // it sends.
        const bool is_self = peer.id == transport_.services().me;
        peer.endpoint = &endpoints_.emplace_back(peer, is_self ? INT64_MAX : credits_.window(),
                                                 sender_.no_request_limit());
    }
    return endpoint_of(peer);
}

Endpoint* Matcher::connect(Context& context, RankMap& map, int rank) noexcept {
    if (Endpoint* known = map.find(rank)) {
        return known;
    }
    lock_.unlock();
    Peer* peer = context.group->find_peer(rank);
    lock_.lock();
    if (peer != nullptr && !context.revoked && map.find(rank) == nullptr) {
        // The first look at a local peer maps its segment, which will tell how it has ended.
        peer->lane.is_present(*peer);
        map.add(rank, endpoint_for(*peer));
        if (context.has_alias() && &map == &context.destinations) {
            channel_.post(*peer, tag::alias, encode(Alias{context.id, context.name}));
        }
    }
    return map.find(rank);
}

Outcome Matcher::prospect(Context& context, int rank, bool blocking) noexcept {
    if (context.revoked || rank == any_source) {
        return context.revoked ? Outcome::revoked : Outcome::done;
    }
    Endpoint* from = context.sources.find(rank);
    if (from == nullptr) {
        return Outcome::failed;
    }
    if (from->peer.lost && (blocking || !from->peer.left)) {
        transport_.report_loss(from->peer);
        return Outcome::failed;
    }
    return Outcome::done;
}

Outcome Matcher::outcome_of_miss(Context& context, int rank, bool blocking) noexcept {
    const std::scoped_lock guard(lock_);
    if (Endpoint* from = rank != any_source ? connect(context, context.sources, rank) : nullptr) {
        from->probed = true;
        if (blocking) {
            credits_.on_blocked(*from);
        }
    }
    const Outcome outcome = prospect(context, rank, blocking);
    if (outcome != Outcome::done) {
        transport_.run_completions();  // which tells the user why
    }
    return outcome;
}

void Matcher::withdraw(Request& receive, Outcome outcome) noexcept {
    receive.context->posted.remove(receive);
    if (receive.rank != any_source) {
        --receive.context->sources.find(receive.rank)->named_receives;
    }
    receive.status = {};
    channel_.finish(receive, outcome);
}

void Matcher::lock_and_post(Request& receive) noexcept {
    const std::scoped_lock guard(lock_);
    if (receive.rank != any_source) {
        connect(*receive.context, receive.context->sources, receive.rank);
    }
    start_receive(receive);
    transport_.run_completions();
}

void Matcher::start_receive(Request& receive) noexcept {
    Context& context = *receive.context;
    receive.is_send = false;
    if (Message* message = context.unexpected.find({receive.rank, receive.tag})) {
        note_start(receive);
        receiver_.accept(receive, context.unexpected.take(*message));
    } else if (const Outcome outcome = prospect(context, receive.rank, receive.blocking);
               outcome == Outcome::done) {
        channel_.follow_kernels(receive);
        post(receive, receive.rank != any_source ? context.sources.find(receive.rank) : nullptr);
    } else {
        receive.status = {};
        channel_.finish(receive, outcome);
    }
}

void Matcher::send(Request& send) noexcept {
    const std::scoped_lock guard(lock_);
    connect(*send.context, send.context->destinations, send.rank);
    start_send(send);
    transport_.run_completions();
}

void Matcher::start_send(Request& send) noexcept {
    const Context& context = *send.context;
    send.is_send = true;
    if (Endpoint* to = context.destinations.find(send.rank)) {
        note_start(send);
        sender_.start(*to, send);
    } else {
        channel_.finish(send, context.revoked ? Outcome::revoked : Outcome::failed);
    }
}

void Matcher::cancel(Request& receive) noexcept {
    const std::scoped_lock guard(lock_);
    if (receive.is_linked()) {
        withdraw(receive, Outcome::cancelled);
        transport_.run_completions();
    }
}

std::optional<Status> Matcher::probe(Context& context, Pattern pattern) noexcept {
    const std::scoped_lock guard(lock_);
    const Message* message = context.unexpected.find(pattern);
    return message != nullptr ? std::optional(message->status()) : std::nullopt;
}

Message::Owner Matcher::claim(Context& context, Pattern pattern) noexcept {
    const std::scoped_lock guard(lock_);
    Message* message = context.unexpected.find(pattern);
    return message != nullptr ? context.unexpected.take(*message) : nullptr;
}

void Matcher::receive(Request& receive, Message::Owner message) noexcept {
    const std::scoped_lock guard(lock_);
    note_start(receive);
    receiver_.accept(receive, std::move(message));
    transport_.run_completions();
}

inline bool Matcher::try_eager(Endpoint& from, Tag tag, Bytes message) noexcept {
    if (tag != tag::eager || message.size() - sizeof(Envelope) > longest_) {
        return false;
    }
    const auto envelope = load<Envelope>(message);
    Context* context = contexts_.find(envelope.context);
    return context != nullptr &&
           receiver_.try_eager(from, *context, envelope, message.subspan(sizeof(Envelope)));
}

bool Matcher::receive(Peer& from, Tag tag, Bytes message) noexcept {
    auto* endpoint = static_cast<Endpoint*>(from.endpoint);
    messages_in_a_row_ =
        std::exchange(last_sender_, endpoint) == endpoint ? messages_in_a_row_ + 1 : 0;
    if (endpoint == nullptr || channel_.settings.trace || !try_eager(*endpoint, tag, message)) {
        return dispatch(from, tag, message);
    }
    if (from.inbound != nullptr && from.inbound->has_message()) {
        receive_run(*endpoint, *from.inbound);
    }
    return true;
}

void Matcher::let_sender_gain(const Request& receive) noexcept {
    const bool names_sender = !receive.is_send && receive.is_linked() && receive.rank != any_source;
    const Endpoint* from = names_sender ? receive.context->sources.find(receive.rank) : nullptr;
    if (from != nullptr && from->peer.inbound != nullptr && !from->peer.inbound->has_message()) {
        const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(1);
        while (std::chrono::steady_clock::now() < end) {
        }
    }
}

bool Matcher::serve(Peer& peer, unsigned spins) noexcept {
    constexpr int most_served = 16;  // before all else has its turn
    for (int served = 0; served < most_served; ++served) {
        peer.lane.deliver_next(peer);
        if (peer.inbound == nullptr || !peer.inbound->await_message(spins)) {
            return false;
        }
        if (!needs_only_serving(peer.inbound->next_tag())) {
            return true;
        }
    }
    return false;
}

[[gnu::flatten]] bool Matcher::watch_ring(Request& receive, unsigned spins) noexcept {
    const bool is_posted = !receive.is_send && receive.is_linked();
    Endpoint* from =
        is_posted ? await_message(*receive.context, receive.rank, spins, receive.payload.size)
                  : nullptr;
    if (from == nullptr) {
        return false;
    }
    const auto take = [&](Tag tag, Bytes message) __attribute__((always_inline)) {
        return try_eager(*from, tag, message);
    };
    Task* task = receive.task;
    if (task != nullptr && receive.payload.device == nullptr && receive_posted(receive, spins)) {
        receive.outcome = Outcome::done;
        task->ended.push(receive);
        task->advance(spins);
    } else if (!from->peer.inbound->read_if(take)) {
        return false;
    } else if (task != nullptr) {
        progress();
    } else if (!receive.context->posted.empty() && from->peer.inbound->has_message()) {
        receive_run(*from, *from->peer.inbound);
    }
    transport_.run_completions();
    return true;
}

void Matcher::receive_run(Endpoint& from, RingReader& ring) noexcept {
    constexpr int longest_run = 64;
    RingReader reader = ring;  // which the compiler can keep in registers
    const auto take = [&](Tag tag, Bytes message) __attribute__((always_inline)) {
        return try_eager(from, tag, message);
    };
    for (int count = 0; count < longest_run && reader.read_if(take); ++count) {
        reader.look_ahead();
    }
    ring = reader;
}

bool Matcher::on_envelope(Endpoint& from, Tag tag, Bytes message) noexcept {
    const auto envelope = decode_front<Envelope>(message);
    Context* context = envelope && envelope->source >= 0 && envelope->tag != any_tag
                           ? contexts_.find(from, envelope->context)
                           : nullptr;
    if (context == nullptr) {
        return false;
    }
    if (tag == tag::rts) {
        return receiver_.on_rts(from, *context, message);
    }
    const bool is_synchronous = tag == tag::synchronous;
    const std::size_t header = is_synchronous ? sizeof(Synchronous) : sizeof(Envelope);
    if (message.size() < header) {
        return false;
    }
    receiver_.on_eager(from, *context, *envelope, message.subspan(header),
                       is_synchronous ? load<Synchronous>(message).send : 0);
    return true;
}

bool Matcher::dispatch(Peer& peer, Tag tag, Bytes message) noexcept {
    Endpoint& from = endpoint_for(peer);
    if (channel_.settings.trace) {
        channel_.trace(peer, false, tag, message, message.size());
    }
    switch (tag) {
        case tag::eager:
        case tag::synchronous:
        case tag::rts:
            return on_envelope(from, tag, message);
        case tag::fin: {
            const auto fin = decode<Fin>(message);
            return fin && sender_.on_fin(from, *fin);
        }
        case tag::credit_return: {
            const auto credit_return = decode<CreditReturn>(message);
            return credit_return && sender_.on_credit_return(from, *credit_return);
        }
        case tag::stalled:
            from.deferred.stalled = !from.deferred.empty();
            return message.empty();
        case tag::awaiting:
            return on_awaiting(from, message);
        case tag::revoke:
            return on_revoke(from, message);
        default: {
            const auto alias = decode<Alias>(message);
            if (!alias || (alias->context ^ Alias::flag) > Contexts::max_index) {
                return false;
            }
            from.aliases[alias->context] = alias->name;
            return true;
        }
    }
}

int Matcher::progress() noexcept {
    constexpr int most_tasks_at_once = 64;
    while (!lost_.empty())
        [[unlikely]] {
            Peer& peer = *lost_.back();
            lost_.pop_back();
            abandon(peer);
        }
    int count = sender_.progress();
    // A task that is resumed meanwhile goes to the back, and waits for the next call.
    const Task* last = channel_.ready_tasks.back();
    for (int turns = 0; last != nullptr && turns < most_tasks_at_once; ++turns) {
        Task* task = channel_.ready_tasks.front();
        last = task != last ? last : nullptr;
        task->unlink();
        count += task->advance(1) ? 1 : 0;
    }
    busy = !lost_.empty() || !sender_.idle() || !channel_.ready_tasks.empty();
    return count;
}

void Matcher::watch() noexcept {
    if (audit_ticker_.due()) {
        audit();
    }
    if (credits_.has_deferred()) {
        credits_.watch();
    } else if (!sender_.has_deferred() && !some_peer_has_left_) [[likely]] {
        return;
    }
    Request* request = blocked_on_();
    if (request == nullptr || request->rank == any_source) {
        return;
    }
    Context& context = *request->context;
    if (request->is_deferred && !context.revoked) {
        Endpoint& to = *context.destinations.find(request->rank);
        sender_.say_stalled(to);
        credits_.on_blocked(to);
    } else if (!request->is_send && request->is_linked()) {
        credits_.on_blocked(*context.sources.find(request->rank));
        // Another thread could still cancel it.
        if (!threaded_ && prospect(context, request->rank, true) != Outcome::done) {
            withdraw(*request, Outcome::failed);
        }
    }
}

}  // namespace vrdma::matching
