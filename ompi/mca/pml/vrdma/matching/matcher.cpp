#include "matching/matcher.hpp"

namespace vrdma::matching {

Matcher::Matcher(Transport& transport, std::size_t job_ranks, const bool& threaded,
                 BlockedOn blocked_on)
    : transport_(transport),
      lock_(transport.lock()),
      threaded_(threaded),
      channel_(transport_, *this),
      credits_(channel_, rendezvous_, job_ranks),
      blocked_on_(std::move(blocked_on)) {
    transport_.attach_matching(this);
    transport_.describe_sends_by([](const Peer& peer, const Services& services) {
        return Protocols(peer, services).describe();
    });
}

Matcher::~Matcher() {
    transport_.whole().stop_background();
    transport_.attach_matching(nullptr);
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
    if (context.has_alias()) {
        for (Endpoint& endpoint : endpoints_) {
            endpoint.last_alias = {};
        }
    }
    contexts_.erase(context);
    if (has_found_mismatch_) {
        transport_.run_completions();
    }
}

Endpoint& Matcher::endpoint_for(Peer& peer) noexcept {
    if (peer.endpoint == nullptr) [[unlikely]] {
        peer.endpoint = &endpoints_.emplace_back(peer, transport_.services(), credits_.window());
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
        // The peer's limits were not known yet if its message has made the endpoint.
        Endpoint& endpoint = endpoint_for(*peer);
        endpoint.protocols = Protocols(*peer, transport_.services());
        map.add(rank, endpoint);
        if (context.has_alias() && &map == &context.destinations) {
            channel_.post(*peer, tag::alias, encode(Alias{context.id, context.name}));
        }
    }
    return map.find(rank);
}

void Matcher::meet(Context& context, std::span<const int> destinations,
                   std::span<const int> sources) noexcept {
    for (const auto& [ranks, map] :
         {std::pair(destinations, &context.destinations), {sources, &context.sources}}) {
        for (const int rank : ranks) {
            if (map->find(rank) == nullptr) [[unlikely]] {
                connect(context, *map, rank);
            }
        }
    }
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

void Matcher::withdraw(Request& receive, Outcome outcome) noexcept {
    receive.context->posted.remove(receive);
    if (receive.rank != any_source) {
        --receive.endpoint->named_receives;
    }
    receive.status = {};
    channel_.finish(receive, outcome);
}

bool Matcher::should_post(Request& receive) noexcept {
    Context& context = *receive.context;
    if (Message* message = context.unexpected.find({receive.rank, receive.tag})) {
        receive.endpoint = message->from;
        receiver_.accept(receive, context.unexpected.take(*message));
        return false;
    }
    const Outcome outcome = prospect(context, receive.rank, receive.blocking);
    if (outcome == Outcome::done) {
        channel_.follow_kernels(receive);
    } else {
        receive.status = {};
        channel_.finish(receive, outcome);
    }
    return outcome == Outcome::done;
}

void Matcher::wait_for(Request& request) noexcept {
    Request* const outer = std::exchange(waits_for_, &request);
    transport_.whole().wait(
        Awaited::transport, [&] { return request.is_over; }, [&] { poll(request); });
    waits_for_ = outer;
}

void Matcher::send(Request& send) noexcept {
    const std::scoped_lock guard(lock_);
    meet(*send.context, {&send.rank, 1}, {});
    start_send(send);
    transport_.run_completions();
}

bool Matcher::send_to_self(Context& context, MatchTag tag, const Payload& payload) noexcept {
    Endpoint* self = context.destinations.find(context.my_rank);
    const bool is_next = self != nullptr && self->is_self && self->pending_sends.empty() &&
                         self->peer.backlog.empty() && self->peer.port.is_drained();
    const bool has_gone =
        is_next && !traces_ &&
        receiver_.deliver_own(*self, context, {context.id, context.my_rank, tag}, payload);
    if (has_gone) {
        self->peer.count_message(sizeof(Envelope) + payload.size);
        transport_.run_completions();
    }
    return has_gone;
}

void Matcher::share(Context& context, std::vector<int>& ranks, MatchTag tag,
                    const Payload& payload) noexcept {
    readers_.clear();
    std::erase_if(ranks, [&](int rank) {
        Endpoint* to = context.destinations.find(rank);
        // The pieces of two messages to one rank must not mingle.
        const bool joins = to != nullptr && sender_.may_share(*to, payload.size) &&
                           std::ranges::find(readers_, to) == readers_.end();
        if (joins) {
            readers_.push_back(to);
        }
        return joins;
    });
    if (!readers_.empty()) {
        sender_.share(readers_, {context.id, context.my_rank, tag}, payload);
    }
}

void Matcher::start_send(Request& send) noexcept {
    const Context& context = *send.context;
    send.is_send = true;
    send.is_over = false;
    send.endpoint = context.destinations.find(send.rank);
    if (send.endpoint != nullptr) {
        note_start(send);
        sender_.start(*send.endpoint, send);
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

void Matcher::start_receive(Request& receive, Message::Owner message) noexcept {
    receive.is_send = receive.is_over = false;
    receive.endpoint = message->from;
    note_start(receive);
    receiver_.accept(receive, std::move(message));
}

void Matcher::receive(Request& receive, Message::Owner message) noexcept {
    const std::scoped_lock guard(lock_);
    start_receive(receive, std::move(message));
    transport_.run_completions();
}

void Matcher::receive_and_wait(Request& receive, Message::Owner message) noexcept {
    const std::scoped_lock guard(lock_);
    message->from->peer.port.expect_to_send(message->size);
    start_receive(receive, std::move(message));
    transport_.end_bursts();
    if (!poll(receive)) {
        wait_for(receive);
    }
    transport_.run_completions();
}

bool Matcher::receive(Peer& from, Tag tag, Bytes message) noexcept {
    return tag == tag::eager && is_usual(from) ? on_eager(endpoint_of(from), message)
                                               : dispatch(from, tag, message);
}

bool Matcher::dispatch(Peer& peer, Tag tag, Bytes message) noexcept {
    Endpoint& from = endpoint_for(peer);
    if (traces_) {
        channel_.trace(peer, false, tag, message, message.size());
    }
    if (const std::size_t head = std::exchange(from.assembly.head, 0); head > 0) {
        return message.size() > head && receiver_.on_piece(from, message.subspan(head));
    }
    switch (tag) {
        case tag::eager:
        case tag::synchronous: {
            const std::size_t head = tag == tag::eager ? sizeof(Envelope) : sizeof(Synchronous);
            return message.size() >= head &&
                   on_eager(from, message, head,
                            tag == tag::eager ? 0 : load<Synchronous>(message).send);
        }
        case tag::pushed:
        case tag::rts: {
            Context* context = context_of(from, message);
            Sender::on_long_message(from);
            return context != nullptr &&
                   (tag == tag::rts ? receiver_.on_rts(from, *context, message)
                                    : receiver_.on_pushed(from, *context, message));
        }
        case tag::piece:
            return receiver_.on_piece(from, message);
        case tag::fin: {
            const auto fin = decode<Fin>(message);
            return fin && sender_.on_fin(from, *fin);
        }
        case tag::credit_return: {
            const auto credit_return = decode<CreditReturn>(message);
            return credit_return && Sender::on_credit_return(from, *credit_return);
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
            from.last_alias = {};
            return true;
        }
    }
}

int Matcher::progress() noexcept {
    while (!lost_.empty())
        [[unlikely]] {
            Peer& peer = *lost_.back();
            lost_.pop_back();
            abandon(peer);
        }
    const int count = sender_.progress();
    return count + advance_tasks();
}

int Matcher::advance_tasks() noexcept {
    constexpr int most_tasks_at_once = 64;
    int count = 0;
    // A task that is resumed meanwhile goes to the back, and waits for the next call.
    const Task* last = channel_.ready_tasks.back();
    for (int turns = 0; last != nullptr && turns < most_tasks_at_once; ++turns) {
        Task* task = channel_.ready_tasks.front();
        last = task != last ? last : nullptr;
        task->unlink();
        count += task->advance() ? 1 : 0;
    }
    busy = !lost_.empty() || !sender_.idle() || !channel_.ready_tasks.empty();
    return count;
}

void Matcher::tick() noexcept {
    if (audit_ticker_.due()) {
        audit();
    }
    if (credits_.has_deferred()) {
        credits_.tick();
    } else if (!sender_.has_deferred() && !some_peer_has_left_) [[likely]] {
        return;
    }
    Request* request = blocked_on();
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
