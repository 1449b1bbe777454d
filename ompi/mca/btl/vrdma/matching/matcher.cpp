#include "matching/matcher.hpp"

#include <thread>

namespace vrdma::matching {

Matcher::Matcher(Transport& transport, std::size_t job_ranks)
    : transport_(transport),
      lock_(transport.lock()),
      channel_(transport, *this),
      credits_(channel_, job_ranks) {
    transport.attach(this);
}

Matcher::~Matcher() {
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
    return context;
}

void Matcher::close(Context& context) noexcept {
    const std::scoped_lock guard(lock_);
    while (Message::Owner message = context.unexpected.take_any()) {
        receiver_.drop(std::move(message));
    }
    if (!receiver_.idle()) {
        for (Endpoint& endpoint : endpoints_) {
            if (endpoint.assembly.context == &context) {
                endpoint.assembly.context = nullptr;
            }
        }
    }
    contexts_.erase(context);
}

Endpoint& Matcher::endpoint_for(Peer& peer) noexcept {
    if (peer.endpoint == nullptr) [[unlikely]] {
        // A rank cannot outrun itself, and could not lend to itself while it sends.
        const bool is_self = peer.id == transport_.services().me;
        peer.endpoint = &endpoints_.emplace_back(peer, is_self ? INT64_MAX : credits_.window());
    }
    return endpoint_of(peer);
}

Endpoint* Matcher::connect(Context& context, int rank) noexcept {
    lock_.unlock();
    Peer* peer = context.group->find_peer(rank);
    lock_.lock();
    if (peer != nullptr && context.endpoints.find(rank) == nullptr) {
        context.endpoints.add(rank, endpoint_for(*peer));
        if (context.has_alias()) {
            channel_.post(*peer, tag::alias, encode(Alias{context.id, context.name}));
        }
    }
    return context.endpoints.find(rank);
}

bool Matcher::send_now(Context& context, int rank, int tag, Bytes data) noexcept {
    const std::scoped_lock guard(lock_);
    Endpoint* to = context.endpoints.find(rank);
    const Envelope envelope{context.id, context.my_rank, tag};
    return to != nullptr &&
           (sender_.send_short(*to, envelope, data) || sender_.send_now(*to, envelope, data));
}

bool Matcher::try_connect(Context& context, int rank) noexcept {
    if (rank != any_source && context.endpoints.find(rank) == nullptr) {
        connect(context, rank);
    }
    return is_connected(context, rank);
}

bool Matcher::can_hear_from(Context& context, int rank) noexcept {
    const std::scoped_lock guard(lock_);
    return try_connect(context, rank);
}

void Matcher::withdraw(Request& receive, Outcome outcome) noexcept {
    receive.context->posted.remove(receive);
    receive.status = {};
    channel_.finish(receive, outcome);
}

void Matcher::lock_and_post(Request& receive) noexcept {
    const std::scoped_lock guard(lock_);
    const bool connected = try_connect(*receive.context, receive.rank);
    receiver_.post(receive);
    if (!connected && receive.is_linked()) [[unlikely]] {
        withdraw(receive, Outcome::failed);
    }
    transport_.run_completions();
}

void Matcher::prepare(Request& request) noexcept {
    const std::scoped_lock guard(lock_);
    channel_.copier.begin(request);
}

void Matcher::send(Request& send) noexcept {
    const std::scoped_lock guard(lock_);
    Endpoint* to = send.context->endpoints.find(send.rank);
    to = to != nullptr ? to : connect(*send.context, send.rank);
    if (to != nullptr) {
        sender_.start(*to, send);
    } else {
        channel_.finish(send, Outcome::failed);
    }
    transport_.run_completions();
}

void Matcher::cancel(Request& receive) noexcept {
    const std::scoped_lock guard(lock_);
    if (receive.is_linked()) {
        withdraw(receive, Outcome::cancelled);
        transport_.run_completions();
    }
}

Message* Matcher::find(Context& context, Pattern pattern) noexcept {
    Message* message = context.unexpected.find(pattern);
    context.probed = message == nullptr ? std::optional(pattern.source) : std::nullopt;
    return message;
}

std::optional<Status> Matcher::probe(Context& context, Pattern pattern) noexcept {
    const std::scoped_lock guard(lock_);
    const Message* message = find(context, pattern);
    return message != nullptr ? std::optional(message->status()) : std::nullopt;
}

Message::Owner Matcher::claim(Context& context, Pattern pattern) noexcept {
    const std::scoped_lock guard(lock_);
    Message* message = find(context, pattern);
    return message != nullptr ? context.unexpected.take(*message) : nullptr;
}

void Matcher::receive(Request& receive, Message::Owner message) noexcept {
    const std::scoped_lock guard(lock_);
    receiver_.accept(receive, std::move(message));
    transport_.run_completions();
}

void Matcher::flush() noexcept {
    std::unique_lock guard(lock_);
    // NOLINTNEXTLINE(modernize-loop-convert): progress may add an endpoint
    for (std::size_t i = 0; i < endpoints_.size(); ++i) {
        const Endpoint& endpoint = endpoints_[i];
        while (endpoint.sending) {
            guard.unlock();
            if (transport_.progress() == 0) {
                std::this_thread::yield();
            }
            guard.lock();
        }
        guard.unlock();
        transport_.flush(endpoint.peer);
        guard.lock();
    }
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
    if (endpoint == nullptr || endpoint->assembly.missing != 0 || channel_.settings.trace ||
        !try_eager(*endpoint, tag, message)) {
        return dispatch(from, tag, message);
    }
    if (from.inbound != nullptr && from.inbound->has_message()) {
        receive_run(*endpoint, *from.inbound);
    }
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
    if (context == nullptr || from.assembly.missing != 0) {
        return false;
    }
    if (tag == tag::eager) {
        receiver_.on_eager(from, *context, *envelope, message.subspan(sizeof(Envelope)));
        return true;
    }
    return tag == tag::head ? receiver_.on_head(from, *context, message)
                            : receiver_.on_rts(from, *context, message);
}

bool Matcher::dispatch(Peer& peer, Tag tag, Bytes message) noexcept {
    Endpoint& from = endpoint_for(peer);
    if (channel_.settings.trace) {
        channel_.trace(peer, false, tag, message, message.size());
    }
    switch (tag) {
        case tag::eager:
        case tag::head:
        case tag::rts:
            return on_envelope(from, tag, message);
        case tag::tail:
            return receiver_.on_tail(from, message);
        case tag::data:
            return rendezvous_.on_data(from, message);
        case tag::cts: {
            const auto cts = decode<Cts>(message);
            return cts && sender_.on_cts(from, *cts);
        }
        case tag::fin: {
            const auto fin = decode<Fin>(message);
            return fin && sender_.on_fin(from, *fin);
        }
        case tag::credit_return: {
            const auto credit_return = decode<CreditReturn>(message);
            return credit_return && Sender::on_credit_return(from, *credit_return);
        }
        case tag::stalled:
            credits_.on_stalled(from);
            return message.empty();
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

bool Matcher::is_awaited(const Endpoint& endpoint) noexcept {
    bool awaited = false;
    contexts_.for_each([&](const Context& context) {
        const auto could_be_it = [&](int rank) {
            return rank == any_source || context.group->peer_id(rank) == endpoint.peer.id;
        };
        awaited = awaited || (context.probed && could_be_it(*context.probed)) ||
                  context.posted.find_by_rank(could_be_it) != nullptr;
    });
    return awaited;
}

int Matcher::progress() noexcept {
    while (!lost_.empty())
        [[unlikely]] {
            Peer& peer = *lost_.back();
            lost_.pop_back();
            abandon(peer);
        }
    int count = channel_.copier.idle() ? 0 : channel_.copier.progress();
    count += sender_.progress();
    if (!credits_.idle()) {
        credits_.progress([this](const Endpoint& endpoint) { return is_awaited(endpoint); });
    }
    busy = !(lost_.empty() && sender_.idle() && credits_.idle() && rendezvous_.idle() &&
             receiver_.idle() && channel_.copier.idle());
    return count;
}

void Matcher::list_peers(std::vector<Peer*>& peers) noexcept {
    sender_.list_peers(peers);
    for (const Endpoint& endpoint : endpoints_) {
        if (!endpoint.awaiting.empty() || endpoint.assembly.missing != 0) {
            peers.push_back(&endpoint.peer);
        }
    }
}

void Matcher::on_loss(Peer& peer) noexcept {
    lost_.push_back(&peer);
    busy = true;
}

void Matcher::abandon(Peer& peer) noexcept {
    Endpoint& endpoint = endpoint_for(peer);
    sender_.abandon(endpoint);
    receiver_.abandon(endpoint);
    rendezvous_.abandon(endpoint);
    contexts_.for_each([&](Context& context) {
        const auto is_it = [&](int rank) {
            return rank != any_source && context.group->peer_id(rank) == peer.id;
        };
        while (Request* receive = context.posted.find_by_rank(is_it)) {
            withdraw(*receive, Outcome::failed);
        }
    });
}

}  // namespace vrdma::matching
