// MPI's point-to-point messages on the transport: the matching layer as its caller sees it.
//
// Any thread may make any call. A request's notify() runs with no lock held, in one of these calls
// or in Transport::progress(), and may make further calls.
#pragma once

#include <deque>

#include "matching/contexts.hpp"
#include "matching/receiver.hpp"
#include "matching/sender.hpp"

namespace vrdma::matching {

class Matcher final : Protocol {
  public:
    Matcher(Transport& transport, std::size_t job_ranks);
    Matcher(const Matcher&) = delete;
    Matcher& operator=(const Matcher&) = delete;
    ~Matcher();

    /// All ranks know the communicator by `name` if it has one, and otherwise by `index`.
    Context& open(std::uint32_t index, const std::optional<GlobalName>& name, int my_rank,
                  std::unique_ptr<Group> group);
    /// It has no request left. Its unmatched messages are dropped.
    void close(Context& context) noexcept;

    /// Sends a standard message of host memory with no request, if all of it can go at once.
    bool send_now(Context& context, int rank, int tag, Bytes data) noexcept;
    /// Inlined send_now(), for up to 44 bytes to a shared-memory peer. False in threaded programs.
    [[gnu::always_inline]] bool send_short(Context& context, int rank, int tag,
                                           Bytes data) const noexcept {
        Endpoint* to = threaded_ ? nullptr : context.endpoints.find(rank);
        return to != nullptr && sender_.send_short(*to, {context.id, context.my_rank, tag}, data);
    }
    /// send_now() as one call to Lane::send(), for a peer with no ring. False in threaded programs.
    [[gnu::always_inline]] bool send_without_ring(Context& context, int rank, int tag,
                                                  Bytes data) const noexcept {
        Endpoint* to = threaded_ ? nullptr : context.endpoints.find(rank);
        return to != nullptr &&
               sender_.send_without_ring(*to, {context.id, context.my_rank, tag}, data);
    }
    /// To be called before a request on a CUDA device is started, by the thread that starts it.
    void prepare(Request& request) noexcept;
    void send(Request& send) noexcept;
    /// Whether a message of host memory this long goes before its receive is posted.
    [[nodiscard]] bool is_eager(std::size_t size) const noexcept {
        return sender_.fits_eager_limit({nullptr, size});
    }

    /// Receives into host memory with no request, if nothing is ahead of this receive and its
    /// message is the next in the sender's ring. It looks there up to `spins` times.
    [[gnu::always_inline]] bool receive_now(Context& context, Pattern pattern,
                                            std::span<std::byte> room, unsigned spins,
                                            Status& status) noexcept;
    void receive(Request& receive) noexcept {
        Context& context = *receive.context;
        if (!threaded_ && context.unexpected.empty() && is_connected(context, receive.rank))
            [[likely]] {
            context.posted.push(receive);
        } else {
            lock_and_post(receive);
        }
    }
    /// Ends the receive as cancelled, unless it has been matched.
    void cancel(Request& receive) noexcept;

    /// False if no further message can come from that rank: no lane reaches it, or it was lost.
    bool can_hear_from(Context& context, int rank) noexcept;
    std::optional<Status> probe(Context& context, Pattern pattern) noexcept;
    /// As probe(), but no receive can match the message other than one that is given it.
    Message::Owner claim(Context& context, Pattern pattern) noexcept;
    void receive(Request& receive, Message::Owner message) noexcept;

    /// Waits until every envelope that was sent will arrive even if this process exits.
    void flush() noexcept;

  private:
    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { rendezvous_.transferred(transfer); }
    int progress() noexcept override;
    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void visit_pending(const VisitPending& visit) override;
    void on_loss(Peer& peer) noexcept override;

    static bool is_connected(const Context& context, int rank) noexcept {
        if (rank == any_source) {
            return true;
        }
        const Endpoint* from = context.endpoints.find(rank);
        return from != nullptr && !from->peer.lost;
    }
    /// As can_hear_from(). The lock is held once, and may be dropped for a while.
    bool try_connect(Context& context, int rank) noexcept;
    void lock_and_post(Request& receive) noexcept;
    void withdraw(Request& receive, Outcome outcome) noexcept;
    Endpoint& endpoint_for(Peer& peer) noexcept;
    /// Null if no lane reaches that rank. The lock is held once, and dropped for a while.
    [[gnu::noinline]] Endpoint* connect(Context& context, int rank) noexcept;
    [[gnu::noinline]] bool dispatch(Peer& peer, Tag tag, Bytes message) noexcept;
    [[gnu::always_inline]] bool try_eager(Endpoint& from, Tag tag, Bytes message) noexcept;
    /// Takes a stream's next messages straight from the ring, while try_eager() can.
    [[gnu::noinline]] void receive_run(Endpoint& from, RingReader& ring) noexcept;
    bool on_envelope(Endpoint& from, Tag tag, Bytes message) noexcept;
    static Message* find(Context& context, Pattern pattern) noexcept;
    bool is_awaited(const Endpoint& endpoint) noexcept;
    void abandon(Peer& peer) noexcept;

    Transport& transport_;
    Lock& lock_;
    const bool& threaded_ = lock_.is_needed();
    Channel channel_;
    /// The most data that an eager message can hold.
    const std::size_t longest_ = channel_.settings.max_message - sizeof(Envelope);
    Sender sender_{channel_};
    Credits credits_;
    Rendezvous rendezvous_{channel_};
    Receiver receiver_{channel_, credits_, rendezvous_};
    Contexts contexts_;
    std::deque<Endpoint> endpoints_;
    std::vector<Peer*> lost_;  // whose requests have yet to be failed
};

inline bool Matcher::receive_now(Context& context, Pattern pattern, std::span<std::byte> room,
                                 unsigned spins, Status& status) noexcept {
    if (threaded_ || pattern.source == any_source || !context.posted.empty() ||
        !context.unexpected.empty() || context.has_alias() || channel_.settings.trace) {
        return false;
    }
    Endpoint* from = context.endpoints.find(pattern.source);
    if (from == nullptr) [[unlikely]] {
        connect(context, pattern.source);  // for the next time
        return false;
    }
    RingReader* ring = from->peer.inbound;
    if (ring == nullptr) {
        return false;
    }
    const std::size_t most = std::min(room.size(), longest_);
    for (unsigned left = busy ? 1 : spins; !ring->has_message();) {
        if (--left == 0) {
            return false;
        }
    }
    const bool taken = ring->read_if([&](Tag tag, Bytes message) {
        if (tag != tag::eager || message.size() - sizeof(Envelope) > most) {
            return false;
        }
        const auto envelope = load<Envelope>(message);
        if (envelope.context != context.id || !pattern.matches(envelope)) {
            return false;
        }
        status = {envelope.source, envelope.tag, message.size() - sizeof(Envelope)};
        copy_bytes(room.data(), message.subspan(sizeof(Envelope)));
        return true;
    });
    if (taken) {
        credits_.give_back(*from, cost_of(status.size));
    }
    return taken;
}

}  // namespace vrdma::matching
