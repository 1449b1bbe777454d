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

/// A search for a message that a receive would match. The caller fills in the first group.
struct Probe {
    Context& context;
    Pattern pattern;
    bool blocking = false;
    /// Unless this is null, it gets the message, which no receive then matches, as for MPI_Mprobe.
    Message::Owner* claimed = nullptr;

    bool is_over = false;  // it has found a message, or none can come
    Outcome outcome = Outcome::done;
    Status status{};
};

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

    /// As Sender::send_now().
    [[gnu::always_inline]] bool send_now(Context& context, int rank, MatchTag tag,
                                         const Payload& payload, Manner manner = {}) noexcept {
        const std::scoped_lock guard(lock_);
        manner.is_exchange = !context.posted.empty();
        return (rank == context.my_rank && send_to_self(context, tag, payload)) ||
               send_now_locked(context, rank, tag, payload, manner);
    }
    /// The same, but only for a short_message, and if the calling thread has the lock's bias.
    [[gnu::always_inline]] bool send_short(Context& context, int rank, MatchTag tag, Bytes data,
                                           Haste haste) noexcept {
        if (data.size() > short_message) {
            return false;
        }
        const Lock::Biased guard(lock_);
        Endpoint* to = guard ? context.destinations.find(rank) : nullptr;
        return to != nullptr && send_short_locked(*to, context, tag, data, haste);
    }
    /// Receives a short message with no request, if it is the next in its sender's port and no
    /// other receive could claim it. `take(tag, data)` gets it where it lies, and may return false
    /// to leave it there. `room` is where the data will go. The two flags are as for
    /// ProtocolFace::await(). The caller holds the lock.
    template <typename Take>
    [[gnu::always_inline]] bool receive_now(Context& context, Pattern pattern, Bytes room,
                                            bool waits, bool may_answer, Take take) noexcept {
        Endpoint* from = context.sources.find(pattern.source);
        if (from == nullptr || !from->peer.lane.traits.is_local || room.size() > short_message ||
            !context.posted.empty() || !context.unexpected.empty()) {
            return false;
        }
        Peer& peer = from->peer;
        if (room.size() > Port::longest) {
            warm_up(from, room);
        } else {
            prefetch_to_write(room.data());
        }
        if (!is_usual(peer) ||
            !(transport_.await(peer, waits, sizeof(Envelope) + room.size(), may_answer) ||
              (waits && transport_.give_way_to(peer)))) {
            return false;
        }
        const auto [kind, bytes] = peer.port.peek();
        if (kind != tag::eager || context_of(*from, bytes) != &context ||
            !pattern.matches(load<Envelope>(bytes)) ||
            !take(load<Envelope>(bytes).tag, bytes.subspan(sizeof(Envelope)))) [[unlikely]] {
            return false;
        }
        transport_.consume(peer);
        credits_.give_back(*from, credit_for(bytes.size() - sizeof(Envelope), false));
        return true;
    }
    /// Starts a send or a receive. A request on a device follows the kernels that the calling
    /// thread has launched.
    void send(Request& send) noexcept;
    [[gnu::always_inline]] void receive(Request& receive) noexcept {
        const std::scoped_lock guard(lock_);
        meet_and_start(receive);
        if (Endpoint* from = receive.endpoint) {
            if (from->named_receives == 1) {  // as in an exchange
                from->peer.port.expect_to_send(likely_size_for(receive));
            }
            if (from->has_probed_message) [[unlikely]] {
                take_left_message(receive);
            }
        }
        if (receive.is_over) {
            transport_.run_completions();
        }
    }
    /// Starts a receive that has no notify(), and returns once it is over.
    [[gnu::always_inline]] void receive_and_wait(Request& receive) noexcept {
        const std::scoped_lock guard(lock_);
        meet_and_start(receive);
        transport_.end_bursts();
        if (receive.is_over && receive.endpoint != nullptr) {
            receive.endpoint->peer.port.expect_to_send(receive.status.size);
        } else if (!receive.is_over && receive.payload.layout == nullptr) {
            warm_up(receive.endpoint, {receive.payload.base, likely_size_for(receive)});
        }
        if (!poll(receive)) [[unlikely]] {
            wait_for(receive);
        }
        transport_.run_completions();
    }
    /// Whether a message of host memory this long goes before its receive is posted.
    [[nodiscard]] bool is_eager(std::size_t size) const noexcept {
        return size <= longest_eager(channel_.settings, false);
    }

    /// The size that the next message for that request is likely to have.
    [[gnu::always_inline]] static std::size_t likely_size_for(const Request& request) noexcept {
        return request.is_send ? 0 : request.context->likely_size.for_room(request.payload.size);
    }
    /// Delivers what the request's peer has sent, until that request is over, and returns whether
    /// it is. If the caller `waits`, it looks for a while. It holds the lock exactly once, and is
    /// to run the completions. Up to so many `more` messages are delivered too, if they are there.
    [[gnu::always_inline]] bool poll(const Request& request, bool waits = true,
                                     std::size_t more = 0) noexcept {
        Endpoint* from = request.endpoint;
        const auto is_done = [&]() __attribute__((always_inline)) {
            return request.is_over &&
                   (more-- == 0 || from == nullptr || !from->peer.port.has_message());
        };
        return request.is_over ||
               poll(from, likely_size_for(request), waits, is_done, none_stays) || request.is_over;
    }

    /// The same for any peer that is talking, until one message has come.
    void poll_any(bool waits, std::size_t likely_size) noexcept {
        poll(
            nullptr, likely_size, waits, [] { return true; }, none_stays);
    }
    /// Advances the tasks whose requests have ended. The caller holds the lock.
    int advance_tasks() noexcept;

    /// Ends the receive as cancelled, unless it has been matched.
    void cancel(Request& receive) noexcept;

    /// True if a probe in that context would surely find nothing, and so would a test of one of its
    /// requests that has not ended. It takes a few loads.
    [[gnu::always_inline]] bool has_nothing_for(const Context& context) noexcept {
        const Lock::Biased guard(lock_);
        return guard && context.unexpected.empty() && !context.revoked && !has_lost_peer_ &&
               transport_.is_idle();
    }
    /// Looks for the message, and waits until the probe is over if that is blocking.
    void probe(Probe& probe) noexcept;
    /// These two are as those above, for a message that a probe has claimed.
    void receive(Request& receive, Message::Owner message) noexcept;
    void receive_and_wait(Request& receive, Message::Owner message) noexcept;

    // These are for a Task, which holds the lock.
    /// Connects to the ranks that a task will send to and receive from. Only one of the program's
    /// threads can do that, and it must hold the lock just once.
    void meet(Context& context, std::span<const int> destinations,
              std::span<const int> sources) noexcept;
    [[gnu::always_inline]] bool send_now_locked(Context& context, int rank, MatchTag tag,
                                                const Payload& payload,
                                                Manner manner) const noexcept {
        Endpoint* to = context.destinations.find(rank);
        return to != nullptr &&
               sender_.send_now<false>(*to, {context.id, context.my_rank, tag}, payload, manner);
    }
    /// The same for a destination that has been found, and a short_message.
    [[gnu::always_inline]] bool send_short_locked(Endpoint& to, const Context& context,
                                                  MatchTag tag, Bytes data,
                                                  Haste haste = Haste::at_once) const noexcept {
        return sender_.send_now<true>(to, {context.id, context.my_rank, tag}, Payload::of(data),
                                      {haste});
    }
    /// Sends host memory to those of the ranks that can all read one copy of it, and takes them off
    /// the list.
    void share(Context& context, std::vector<int>& ranks, MatchTag tag,
               const Payload& payload) noexcept;
    void start_send(Request& send) noexcept;
    [[gnu::always_inline]] void start_receive(Request& receive) noexcept {
        start_receive(receive, receive.context->sources.find(receive.rank));
    }
    /// Has the next progress call advance the task.
    void resume(Task& task) noexcept { channel_.resume(task); }

    [[nodiscard]] bool is_threaded() const noexcept { return threaded_; }
    [[nodiscard]] ProtocolFace transport() const noexcept { return transport_; }

    /// Whether the job may go on without that peer. It may not if the peer is in communicators that
    /// all have fatal errors, because a message to it could be lost with no request to say so.
    bool can_outlive(const Peer& peer) noexcept;
    /// What a request that is not over waits for. The caller holds the lock.
    static Blocker blocker_of(const Request& request) noexcept;
    /// For a rank that finalizes. Waits until all that it has sent will arrive even if it exits.
    void flush() noexcept;

  private:
    static constexpr auto none_stays = [](Endpoint& /*from*/, RingMessage /*record*/) {
        return false;
    };

    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { rendezvous_.transferred(transfer); }
    [[gnu::noinline]] int progress() noexcept override;
    void tick() noexcept override;
    [[nodiscard]] bool is_timing() const noexcept override { return credits_.has_deferred(); }

    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void visit_pending(const VisitPending& visit) override;
    [[nodiscard]] std::optional<Blocker> blocker() const noexcept override;
    void on_loss(Peer& peer) noexcept override;

    /// The program may leave MPI with this request under way.
    void note_start(const Request& request) noexcept {
        if (!request.blocking) {
            alarm_.set();
        }
    }
    [[gnu::always_inline]] void meet_and_start(Request& receive) noexcept {
        start_receive(receive, meet_source(*receive.context, receive.rank));
    }
    /// Null for a wildcard, and as connect().
    [[gnu::always_inline]] Endpoint* meet_source(Context& context, int rank) noexcept {
        if (rank == any_source) {
            return nullptr;
        }
        Endpoint* from = context.sources.find(rank);
        return from != nullptr ? from : connect(context, context.sources, rank);
    }
    [[gnu::always_inline]] void start_receive(Request& receive, Endpoint* from) noexcept {
        receive.is_send = receive.is_over = false;
        receive.endpoint = from;
        note_start(receive);
        const Context& context = *receive.context;
        const bool is_plain =
            context.unexpected.empty() && receive.payload.device == nullptr &&
            (from != nullptr ? !from->peer.lost : receive.rank == any_source && !context.revoked);
        if (is_plain || should_post(receive)) [[likely]] {
            receive.context->posted.push(receive);
            if (from != nullptr) {
                ++from->named_receives;
            }
        }
    }
    void start_receive(Request& receive, Message::Owner message) noexcept;
    /// Returns false if it has instead given the receive a message that came early, or failed it.
    [[gnu::noinline]] bool should_post(Request& receive) noexcept;
    /// Whether a receive or a probe for that rank is worth waiting for, and if not, how it ends.
    /// A peer that has finalized fails only one that blocks: any other may yet be cancelled.
    Outcome prospect(Context& context, int rank, bool blocking) noexcept;

    /// Whether an eager message of that peer's needs nothing but on_eager().
    [[nodiscard, gnu::always_inline]] bool is_usual(const Peer& peer) const noexcept {
        return peer.endpoint != nullptr && !traces_ && endpoint_of(peer).assembly.head == 0;
    }
    /// Whether more messages are likely to follow that peer's next one. Several receives await it,
    /// or messages are coming early.
    [[nodiscard]] bool is_in_burst(const Peer& peer) const noexcept {
        return endpoint_of(peer).named_receives > 1 || channel_.counters.unmatched_bytes > 0;
    }
    /// A message for which `stays(endpoint, record)` is left in its port.
    template <typename Done, typename Stays>
    [[gnu::always_inline]] bool poll(Endpoint* from, std::size_t likely_size, bool waits, Done done,
                                     Stays stays) noexcept {
        const auto take = [&](Peer & peer, RingMessage record) __attribute__((always_inline)) {
            if (!is_usual(peer)) [[unlikely]] {
                return Handling::by_lane;
            }
            if (stays(endpoint_of(peer), record)) {
                return Handling::stays;
            }
            if (record.tag != tag::eager) {
                return Handling::by_lane;
            }
            if (record.bytes.size() > RingLayout::longest_claimed && is_in_burst(peer)) {
                peer.port.fetch_second();
            }
            return on_eager(endpoint_of(peer), record.bytes) ? Handling::done : Handling::by_lane;
        };
        return transport_.poll(from != nullptr ? &from->peer : nullptr, waits,
                               sizeof(Envelope) + likely_size, take, done);
    }
    /// Uses the time until a message comes to fetch the start of its buffer, which may be cold.
    [[gnu::always_inline]] static void warm_up(const Endpoint* from, Bytes room) noexcept {
        constexpr std::size_t line = 64;
        if (from != nullptr && from->peer.port.has_message()) {
            return;
        }
        for (std::size_t offset = 0; offset < std::min(room.size(), 64 * line); offset += line) {
            prefetch_to_write(room.data() + offset);
        }
    }
    /// Copies a message from this rank straight to its receive, if that is posted.
    [[gnu::noinline]] bool send_to_self(Context& context, MatchTag tag,
                                        const Payload& payload) noexcept;
    [[gnu::noinline]] void wait_for(Request& request) noexcept;
    [[nodiscard]] Request* blocked_on() const {
        return waits_for_ != nullptr ? waits_for_ : blocked_on_();
    }

    void withdraw(Request& receive, Outcome outcome) noexcept;
    Endpoint& endpoint_for(Peer& peer) noexcept;
    /// Finds a rank in the context's sources or destinations, or adds it. Null if no lane reaches
    /// it or the context is revoked. The lock is held once, and may be dropped for a while.
    [[gnu::noinline]] Endpoint* connect(Context& context, RankMap& map, int rank) noexcept;
    [[gnu::noinline]] bool dispatch(Peer& peer, Tag tag, Bytes message) noexcept;
    /// The context of a message that starts with an envelope. Null if it is malformed.
    [[gnu::always_inline]] Context* context_of(Endpoint& from, Bytes message) noexcept {
        if (message.size() < sizeof(Envelope)) {
            return nullptr;
        }
        const auto envelope = load<Envelope>(message);
        return envelope.source >= 0 && envelope.tag != any_tag
                   ? contexts_.find(from, envelope.context)
                   : nullptr;
    }
    /// Returns false for a malformed message, and has then done nothing.
    [[gnu::always_inline]] bool on_eager(Endpoint& from, Bytes message,
                                         std::size_t head = sizeof(Envelope),
                                         std::uint64_t send = 0) noexcept {
        Context* context = context_of(from, message);
        if (context != nullptr) [[likely]] {
            receiver_.on_eager(from, *context, load<Envelope>(message), message.subspan(head),
                               send);
        }
        return context != nullptr;
    }
    bool on_revoke(Endpoint& from, Bytes message) noexcept;
    void revoke_here(Context& context) noexcept;
    void abandon(Peer& peer) noexcept;

    // These are in probes.cpp.
    /// Whether that message is the one that the probe would find. If so, the probe is over.
    bool finds_in_port(Probe& probe, Endpoint& from, RingMessage record) noexcept;
    /// Delivers what that peer has sent, or any peer, until the probe is over.
    void look_for(Probe& probe, Endpoint* from) noexcept;
    /// For a probe that has found nothing at its first look.
    [[gnu::noinline]] void go_on_probing(Probe& probe, Endpoint* from) noexcept;
    /// A receive is matched at once by the message that a probe has found, wherever that is.
    [[gnu::noinline]] void take_left_message(const Request& receive) noexcept;

    // These are in audit.cpp.
    void audit() noexcept;
    void audit_unmatched(const Context& context) noexcept;
    void audit_posted(Context& context) noexcept;
    bool on_awaiting(Endpoint& from, Bytes message) noexcept;
    /// Ends the job if a peer's tag shows that it has made another collective call than this rank.
    void check_call(const Context& context, const Endpoint& from, MatchTag tag,
                    bool has_data) noexcept;

    const ProtocolFace transport_;
    Lock& lock_;
    Alarm& alarm_ = transport_.services().alarm;
    const bool& threaded_;
    Channel channel_;
    const bool traces_ = channel_.settings.trace;
    Contexts contexts_;
    Sender sender_{channel_};
    Rendezvous rendezvous_{channel_, credits_};
    Credits credits_;
    Receiver receiver_{channel_, credits_, rendezvous_};
    const BlockedOn blocked_on_;
    static inline thread_local Request* waits_for_ = nullptr;
    std::vector<Request*> probes_;  // that block

    /// The size of the last message that a probe found, which the next is likely to have too.
    std::size_t probed_size_ = 0;

    Ticker audit_ticker_{Millis(500)};
    bool has_found_mismatch_ = false;

    bool has_lost_peer_ = false;
    bool some_peer_has_left_ = false;  // normally
    std::deque<Endpoint> endpoints_;
    std::vector<Endpoint*> readers_;  // for share()
    std::vector<Peer*> lost_;         // whose requests have yet to be failed
};

}  // namespace vrdma::matching
