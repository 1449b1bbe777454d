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
    bool send_now(Context& context, int rank, int tag, Bytes data) noexcept {
        const std::scoped_lock guard(lock_);
        Endpoint* to = context.endpoints.find(rank);
        return to != nullptr && sender_.send_now(*to, {context.id, context.my_rank, tag}, data);
    }
    void send(Request& send) noexcept;
    /// Whether a message of host memory this long goes before its receive is posted.
    [[nodiscard]] bool is_eager(std::size_t size) const noexcept {
        return sender_.is_short({nullptr, size});
    }

    /// Receives into host memory with no request, if nothing is ahead of this receive and its
    /// message is the next in the sender's ring. It looks there up to `spins` times.
    std::optional<Status> receive_now(Context& context, Pattern pattern, std::span<std::byte> room,
                                      unsigned spins) noexcept;
    void receive(Request& receive) noexcept {
        const std::scoped_lock guard(lock_);
        receiver_.post(receive);
        transport_.report();
    }
    /// Ends the receive as cancelled, unless it has been matched.
    void cancel(Request& receive) noexcept;

    std::optional<Status> probe(Context& context, Pattern pattern) noexcept;
    /// As probe(), but no receive can match the message other than one that is given it.
    Message::Owner claim(Context& context, Pattern pattern) noexcept;
    void receive(Request& receive, Message::Owner message) noexcept;

    /// Waits until every envelope that was sent will arrive even if this process exits.
    void drain() noexcept;

  private:
    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { rendezvous_.transferred(transfer); }
    int progress() noexcept override;
    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void on_loss(Peer& peer) noexcept override;

    Endpoint& endpoint_for(Peer& peer) noexcept;
    /// Null if no lane reaches that rank. The lock is held once, and dropped for a while.
    [[gnu::noinline]] Endpoint* connect(Context& context, int rank) noexcept;
    [[gnu::noinline]] bool dispatch(Endpoint& from, Tag tag, Bytes message) noexcept;
    static Message* find(Context& context, Pattern pattern) noexcept;
    bool is_awaited(const Endpoint& endpoint) noexcept;
    void abandon(Peer& peer) noexcept;

    Transport& transport_;
    Lock& lock_;
    Channel channel_;
    Sender sender_{channel_};
    Credits credits_;
    Rendezvous rendezvous_{channel_};
    Receiver receiver_{channel_, credits_, rendezvous_};
    Contexts contexts_;
    std::deque<Endpoint> endpoints_;
    std::vector<Peer*> lost_;  // whose requests have yet to be failed
};

inline std::optional<Status> Matcher::receive_now(Context& context, Pattern pattern,
                                                  std::span<std::byte> room,
                                                  unsigned spins) noexcept {
    if (lock_.is_needed() || pattern.source == any_source || !context.posted.empty() ||
        !context.unexpected.empty() || context.has_alias() || channel_.settings.trace) {
        return std::nullopt;
    }
    Endpoint* from = context.endpoints.find(pattern.source);
    if (from == nullptr) [[unlikely]] {
        connect(context, pattern.source);  // for the next time
        return std::nullopt;
    }
    RingReader* ring = from->peer.inbound;
    if (ring == nullptr) {
        return std::nullopt;
    }
    for (unsigned left = busy ? 1 : spins; !ring->has_message();) {
        if (--left == 0) {
            return std::nullopt;
        }
    }
    Status status;
    const bool taken = ring->read_if([&](Tag tag, Bytes message) {
        const auto envelope = decode_front<Envelope>(message);
        if (tag != tag::eager || !envelope || envelope->context != context.id ||
            !pattern.matches(*envelope) || message.size() - sizeof(Envelope) > room.size() ||
            message.size() > channel_.settings.max_message) {
            return false;
        }
        status = {envelope->source, envelope->tag, message.size() - sizeof(Envelope)};
        copy_bytes(room.data(), message.subspan(sizeof(Envelope)));
        return true;
    });
    if (!taken) {
        return std::nullopt;
    }
    credits_.give_back(*from, cost_of(status.size));
    return status;
}

}  // namespace vrdma::matching
