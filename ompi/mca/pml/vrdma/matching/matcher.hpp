// MPI's point-to-point messages on the transport: the matching layer as its caller sees it.
//
// Any thread may make any call. A request's notify() runs in one of these calls or in
// Transport::progress(), and may make further calls once it has dropped the lock.
#pragma once

#include <deque>
#include <functional>

#include "matching/contexts.hpp"
#include "matching/receiver.hpp"
#include "matching/sender.hpp"

namespace vrdma::matching {

class Matcher final : Protocol {
  public:
    /// Returns a request that the calling thread cannot leave MPI without, or null if none is
    /// known.
    using BlockedOn = std::function<Request*()>;

    /// `threaded` says whether several of the program's threads may be in MPI at once.
    Matcher(Transport& transport, std::size_t job_ranks, const bool& threaded,
            BlockedOn blocked_on);
    Matcher(const Matcher&) = delete;
    Matcher& operator=(const Matcher&) = delete;
    ~Matcher();

    /// All ranks know the communicator by `name` if it has one, and otherwise by `index`.
    Context& open(std::uint32_t index, const std::optional<GlobalName>& name, int my_rank,
                  std::unique_ptr<Group> group);
    /// The context must have no request left. Its unmatched messages are dropped.
    void close(Context& context) noexcept;
    void keep(Context& context, std::unique_ptr<Collectives> collectives) noexcept {
        const std::scoped_lock guard(lock_);
        context.collectives = std::move(collectives);
    }
    /// MPIX_Comm_revoke: on all of its ranks, ends the requests that have yet to be matched.
    void revoke(Context& context) noexcept;

    /// Sends a standard message of host memory with no request, if all of it can go at once.
    [[gnu::always_inline]] bool send_now(Context& context, int rank, MatchTag tag,
                                         const Payload& payload, Haste haste) noexcept {
        const std::scoped_lock guard(lock_);
        Endpoint* to = context.destinations.find(rank);
        return to != nullptr && sender_.send_now(*to, {context.id, context.my_rank, tag}, payload,
                                                 !context.posted.empty(), haste);
    }
    /// The same with no call at all, for up to 44 bytes to a shared-memory peer. Like the other
    /// inlined calls, it serves only the thread that has the lock's bias.
    [[gnu::always_inline]] bool send_short(Context& context, int rank, MatchTag tag,
                                           Bytes data) const noexcept {
        const Lock::Biased guard(lock_);
        Endpoint* to = guard ? context.destinations.find(rank) : nullptr;
        return to != nullptr && Sender::send_short(*to, {context.id, context.my_rank, tag}, data);
    }
    /// As send_short(). For a peer with no ring, it makes one call to the lane.
    [[gnu::always_inline]] bool send_short_anywhere(Context& context, int rank, MatchTag tag,
                                                    Bytes data, Haste haste) const noexcept {
        const Lock::Biased guard(lock_);
        Endpoint* to = guard ? context.destinations.find(rank) : nullptr;
        const Envelope envelope{context.id, context.my_rank, tag};
        return to != nullptr &&
               (to->peer.ring != nullptr ? Sender::send_short(*to, envelope, data)
                                         : Sender::send_by_lane(*to, envelope, data, haste));
    }
    /// A request on a device follows the kernels that the calling thread has launched.
    void send(Request& send) noexcept;
    /// Whether a message of host memory this long goes before its receive is posted.
    [[nodiscard]] bool is_eager(std::size_t size) const noexcept {
        return sender_.fits_eager_limit({nullptr, size});
    }

    /// Receives into host memory with no request, if nothing is ahead of this receive and its
    /// message is the next in the sender's ring. It looks there up to `spins` times.
    [[gnu::always_inline]] bool receive_now(Context& context, Pattern pattern, const Payload& room,
                                            unsigned spins, Status& status) noexcept {
        const Lock::Biased guard(lock_);
        return guard && context.posted.empty() && context.unexpected.empty() &&
               take_from_ring(context, pattern, room, spins, status) != nullptr;
    }
    /// The same for a receive of host memory that is the oldest posted one. It then has its status,
    /// and is the caller's to end: it will not be notified. The caller holds the lock.
    [[gnu::always_inline]] bool receive_posted(Request& receive, unsigned spins) noexcept {
        Context& context = *receive.context;
        Endpoint* from = context.posted.oldest() == &receive
                             ? take_from_ring(context, {receive.rank, receive.tag}, receive.payload,
                                              spins, receive.status)
                             : nullptr;
        if (from != nullptr) {
            receive.unlink();
            from->named_receives -= receive.rank != any_source ? 1 : 0;
        }
        return from != nullptr;
    }
    /// For a thread that waits for this receive. Looks up to `spins` times at its sender's ring,
    /// and ends the receives that the messages there are for. False if that has come to nothing.
    /// The caller holds the lock just once.
    bool watch_ring(Request& receive, unsigned spins) noexcept;
    /// For a thread that waits for this receive and many more. If the sender's ring is empty, it
    /// leaves that alone for a microsecond. A reader that has caught up takes the line that the
    /// writer is filling from under it, for each message.
    static void let_sender_gain(const Request& receive) noexcept;
    [[gnu::always_inline]] void receive(Request& receive) noexcept {
        Context& context = *receive.context;
        if (const Lock::Biased guard(lock_);
            guard && context.unexpected.empty() && receive.payload.device == nullptr) [[likely]] {
            const bool is_named = receive.rank != any_source;
            Endpoint* from = is_named ? context.sources.find(receive.rank) : nullptr;
            if (is_named ? from != nullptr && !(has_lost_a_peer_ && from->peer.lost)
                         : !context.revoked) [[likely]] {
                post(receive, from);
                return;
            }
        }
        lock_and_post(receive);
    }
    /// Ends the receive as cancelled, unless it has been matched.
    void cancel(Request& receive) noexcept;

    std::optional<Status> probe(Context& context, Pattern pattern) noexcept;
    /// MPI_Mprobe: takes the message out of the queue.
    Message::Owner claim(Context& context, Pattern pattern) noexcept;
    void receive(Request& receive, Message::Owner message) noexcept;
    /// How a probe of that rank ends when it has found nothing. Outcome::done means that it may be
    /// tried again.
    Outcome outcome_of_miss(Context& context, int rank, bool blocking) noexcept;

    /// While one lives, the report lists a blocking probe.
    class Probing {
      public:
        Probing(Matcher& matcher, Context& context, Pattern pattern);
        Probing(const Probing&) = delete;
        Probing& operator=(const Probing&) = delete;
        ~Probing();

      private:
        Matcher& matcher_;
        Request request_;
    };

    // These are for a Task, which holds the lock.

    /// Connects to the ranks that a task will send to and receive from. Only one of the program's
    /// threads can do that, and it must hold the lock just once.
    void meet(Context& context, std::span<const int> destinations,
              std::span<const int> sources) noexcept {
        for (const int rank : destinations) {
            if (context.destinations.find(rank) == nullptr) [[unlikely]] {
                connect(context, context.destinations, rank);
            }
        }
        for (const int rank : sources) {
            if (context.sources.find(rank) == nullptr) [[unlikely]] {
                connect(context, context.sources, rank);
            }
        }
    }
    /// send_now(), with the short path inlined.
    [[gnu::always_inline]] bool send_directly(Context& context, int rank, MatchTag tag,
                                              const Payload& payload, bool is_exchange) noexcept {
        Endpoint* to = context.destinations.find(rank);
        const Envelope envelope{context.id, context.my_rank, tag};
        return to != nullptr &&
               ((payload.layout == nullptr &&
                 Sender::send_short(*to, envelope, {payload.base, payload.size})) ||
                sender_.send_now(*to, envelope, payload, is_exchange));
    }
    /// As Sender::push_now().
    bool push_directly(Context& context, int rank, MatchTag tag, const Payload& payload,
                       Task& task) noexcept {
        Endpoint* to = context.destinations.find(rank);
        return to != nullptr &&
               sender_.push_now(*to, {context.id, context.my_rank, tag}, payload, task);
    }
    void start_send(Request& send) noexcept;
    void start_receive(Request& receive) noexcept;
    /// receive_now(), for a pattern that the caller knows no posted receive to share. It also takes
    /// a short message that has come early.
    [[gnu::always_inline]] bool receive_next(Context& context, Pattern pattern, const Payload& room,
                                             unsigned spins, Status& status) noexcept {
        Message* early = context.unexpected.find(pattern);
        return early != nullptr ? receiver_.take_whole(context, *early, room, status)
                                : take_from_ring(context, pattern, room, spins, status) != nullptr;
    }
    /// Has the next progress call advance the task.
    void resume(Task& task) noexcept { channel_.resume(task); }
    [[nodiscard]] bool is_threaded() const noexcept { return threaded_; }
    [[nodiscard]] Transport& transport() const noexcept { return transport_; }

    /// Whether the job may go on without that peer. It may not if the peer is in communicators that
    /// all have fatal errors, because a message to it could be lost with no request to say so.
    bool can_outlive(const Peer& peer) noexcept;
    /// For a rank that finalizes. Waits until all that it has sent will arrive even if it exits.
    void flush() noexcept;

  private:
    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { rendezvous_.transferred(transfer); }
    [[gnu::noinline]] int progress() noexcept override;
    void watch() noexcept override;
    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void visit_pending(const VisitPending& visit) override;
    void on_loss(Peer& peer) noexcept override;

    /// The program may leave MPI with this request under way.
    void note_start(const Request& request) noexcept {
        if (!request.blocking) {
            alarm_.set();
        }
    }
    /// `from` is null for a wildcard.
    [[gnu::always_inline]] void post(Request& receive, Endpoint* from) noexcept {
        note_start(receive);
        receive.context->posted.push(receive);
        if (from != nullptr) {
            ++from->named_receives;
        }
    }
    /// Whether a receive or a probe for that rank is worth waiting for, and if not, how it ends.
    /// A peer that has finalized fails only one that blocks: any other may yet be cancelled.
    Outcome prospect(Context& context, int rank, bool blocking) noexcept;
    /// Returns the sender, or null if no message has been taken.
    [[gnu::always_inline]] Endpoint* take_from_ring(Context& context, Pattern pattern,
                                                    const Payload& room, unsigned spins,
                                                    Status& status) noexcept;
    /// How much of the next record to fetch while a receive with so much room waits for it. A
    /// longer record would be taken from under its writer, unless that writes past the caches.
    [[gnu::always_inline]] static std::size_t worth_fetching(const Peer& from,
                                                             std::size_t room) noexcept {
        const bool is_worth =
            room <= 512 || (room <= 2048 && from.ring != nullptr && from.ring->gauge().is_far());
        return is_worth ? sizeof(Envelope) + room : 0;
    }
    /// Null unless that rank has a ring to this one, and a message turns up in it.
    [[gnu::always_inline]] Endpoint* await_message(const Context& context, int rank, unsigned spins,
                                                   std::size_t room) const noexcept;
    /// Whether the message is one that needs no callback and no request of its receiver.
    static bool needs_only_serving(Tag tag) noexcept {
        return tag == tag::offer || tag == tag::access || tag == tag::credit_return;
    }
    /// Serves such messages that are next in the peer's ring, as accesses to windows are in a
    /// fence. Returns whether another kind of message has turned up behind them.
    [[gnu::noinline]] static bool serve(Peer& peer, unsigned spins) noexcept;
    void lock_and_post(Request& receive) noexcept;
    /// The peer that has sent all of the last few messages, or null. A wildcard looks there first.
    [[nodiscard]] Endpoint* usual_sender() const noexcept {
        return messages_in_a_row_ >= 8 ? last_sender_ : nullptr;
    }
    void withdraw(Request& receive, Outcome outcome) noexcept;
    Endpoint& endpoint_for(Peer& peer) noexcept;
    /// Finds a rank in the context's sources or destinations, or adds it. Null if no lane reaches
    /// it or the context is revoked. The lock is held once, and may be dropped for a while.
    [[gnu::noinline]] Endpoint* connect(Context& context, RankMap& map, int rank) noexcept;
    [[gnu::noinline]] bool dispatch(Peer& peer, Tag tag, Bytes message) noexcept;
    [[gnu::always_inline]] bool try_eager(Endpoint& from, Tag tag, Bytes message) noexcept;
    /// Takes a stream's next messages straight from the ring, while try_eager() can.
    [[gnu::noinline]] void receive_run(Endpoint& from, RingReader& ring) noexcept;
    bool on_envelope(Endpoint& from, Tag tag, Bytes message) noexcept;
    bool on_revoke(Endpoint& from, Bytes message) noexcept;
    void revoke_here(Context& context) noexcept;
    void abandon(Peer& peer) noexcept;

    // These are in audit.cpp.
    void audit() noexcept;
    void audit_unmatched(const Context& context) noexcept;
    void audit_posted(Context& context) noexcept;
    bool on_awaiting(Endpoint& from, Bytes message) noexcept;
    /// Ends the job if a peer's tag shows that it has made another collective call than this rank.
    void check_call(const Context& context, const Endpoint& from, MatchTag tag,
                    bool has_data) noexcept;

    Transport& transport_;
    Lock& lock_;
    Alarm& alarm_ = transport_.services().alarm;
    const bool& threaded_;
    Channel channel_;
    /// The most data that an eager message can hold.
    const std::size_t longest_ = channel_.settings.max_message - sizeof(Envelope);
    Sender sender_{channel_};
    Rendezvous rendezvous_{channel_, credits_};
    Credits credits_;
    Receiver receiver_{channel_, credits_, rendezvous_};
    const BlockedOn blocked_on_;
    std::vector<Request*> probes_;
    Endpoint* last_sender_ = nullptr;  // of those whose messages progress has found
    std::size_t messages_in_a_row_ = 0;
    Ticker audit_ticker_{Millis(500)};
    bool has_found_mismatch_ = false;
    bool has_lost_a_peer_ = false;
    bool some_peer_has_left_ = false;  // normally
    Contexts contexts_;
    std::deque<Endpoint> endpoints_;
    std::vector<Peer*> lost_;  // whose requests have yet to be failed
};

inline Endpoint* Matcher::await_message(const Context& context, int rank, unsigned spins,
                                        std::size_t room) const noexcept {
    Endpoint* from = rank != any_source ? context.sources.find(rank) : usual_sender();
    const RingReader* ring = from != nullptr ? from->peer.inbound : nullptr;
    if (ring == nullptr || context.has_alias() || context.revoked || channel_.settings.trace) {
        return nullptr;
    }
    if (!ring->await_message(busy ? 1 : spins, worth_fetching(from->peer, room))) {
        return nullptr;
    }
    // A short message is often answered by another.
    if (room <= RingLayout::line - RingLayout::word - sizeof(Envelope) &&
        from->peer.ring != nullptr) {
        from->peer.ring->expect_short();
    }
    return !needs_only_serving(ring->next_tag()) || serve(from->peer, spins) ? from : nullptr;
}

inline Endpoint* Matcher::take_from_ring(Context& context, Pattern pattern, const Payload& room,
                                         unsigned spins, Status& status) noexcept {
    Endpoint* from = await_message(context, pattern.source, spins, room.size);
    if (from == nullptr) {
        return nullptr;
    }
    const std::size_t most = std::min(room.size, longest_);
    const bool taken = from->peer.inbound->read_if([&](Tag tag, Bytes message) {
        if (tag != tag::eager || message.size() - sizeof(Envelope) > most) {
            return false;
        }
        const auto envelope = load<Envelope>(message);
        if (envelope.context != context.id || !pattern.matches(envelope) || envelope.source < 0) {
            return false;
        }
        status = {envelope.source, envelope.tag, message.size() - sizeof(Envelope)};
        room.unpack(0, message.subspan(sizeof(Envelope)));
        return true;
    });
    if (taken) {
        credits_.give_back(*from, cost_of(status.size));
        return from;
    }
    // If only a part of a pushed message is copied, no other message may end this receive. The
    // negative tags, which belong to collectives, are never received by two threads.
    const bool is_sure_of_it =
        pattern.source != any_source && (!threaded_ || pattern.tag < any_tag);
    return is_sure_of_it && receiver_.take_pushed(*from, context, pattern, room, spins, status)
               ? from
               : nullptr;
}

}  // namespace vrdma::matching
