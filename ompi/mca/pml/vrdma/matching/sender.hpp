// The sending side: envelopes in order, with the data that credit allows.
//
// A send above the eager limit ends only once it has been matched, whichever path its data takes.
#pragma once

#include "matching/channel.hpp"
#include "matching/context.hpp"
#include "matching/table.hpp"

namespace vrdma::matching {

class Sender {
  public:
    explicit Sender(Channel& channel);

    /// Sends a standard message of host memory if all of it can go now. In an exchange the peer is
    /// busy with its own send, and so gains nothing from getting this one in pieces.
    bool send_now(Endpoint& to, const Envelope& envelope, const Payload& payload, bool is_exchange,
                  Haste haste = Haste::at_once) noexcept;
    /// Inlined send_now(), for a message that fits one cache line of a ring.
    [[gnu::always_inline]] static bool send_short(Endpoint& to, Envelope envelope,
                                                  Bytes data) noexcept {
        const auto fill = [&](std::byte * room) __attribute__((always_inline)) {
            new (room) Envelope(envelope);
            copy_short(room + sizeof envelope, data);
        };
        if (!may_send_now(to, data.size()) ||
            !Outbox::send_short(to.peer, tag::eager, sizeof envelope + data.size(), fill)) {
            return false;
        }
        to.credit -= cost_of(data.size());
        return true;
    }

    /// Inlined send_now(), for host memory with no gaps and a peer with no ring.
    [[gnu::always_inline]] static bool send_by_lane(Endpoint& to, Envelope envelope, Bytes data,
                                                    Haste haste) noexcept {
        Peer& peer = to.peer;
        if (!may_send_now(to, data.size()) ||
            sizeof(Synchronous) + data.size() > peer.max_message || !peer.backlog.empty() ||
            peer.lost || !peer.lane.send(peer, tag::eager, encode(envelope), data, haste)) {
            return false;
        }
        to.credit -= cost_of(data.size());
        return true;
    }

    /// Pushes a task's long message of host memory with no request, if the ring is the path for it
    /// and has room. A task's receive is sure to be posted, so its send need not wait for the
    /// match.
    bool push_now(Endpoint& to, const Envelope& envelope, const Payload& payload,
                  Task& task) noexcept;

    void start(Endpoint& to, Request& send) noexcept;
    [[nodiscard]] bool fits_eager_limit(const Payload& payload) const noexcept;

    /// These return false for a malformed message.
    bool on_fin(Endpoint& from, const Fin& fin) noexcept;
    bool on_credit_return(Endpoint& from, const CreditReturn& credit_return) const noexcept;
    /// The program is blocked in a deferred send to this peer.
    void say_stalled(Endpoint& to) noexcept;

    /// Sends below this size need no request. It is 0 when tracing, as they write no trace.
    [[nodiscard]] std::size_t no_request_limit() const noexcept { return no_request_limit_; }
    [[nodiscard]] bool has_deferred() const noexcept { return deferred_ > 0; }
    [[nodiscard]] bool idle() const noexcept { return sending_.empty(); }
    /// Whether every send has ended.
    [[nodiscard]] bool is_done() const noexcept { return idle() && outgoing_.empty(); }
    int progress() noexcept;
    template <typename Visit>
    void for_each_outgoing(Visit visit) {
        outgoing_.for_each(visit);
    }
    /// Fails the sends to a peer that was lost.
    void abandon(Endpoint& endpoint) noexcept;
    /// Ends the sends on a revoked communicator of which nothing has gone to that peer.
    void revoke(Endpoint& to, const Context& context) noexcept;

  private:
    static bool may_send_now(const Endpoint& to, std::size_t size) noexcept {
        return to.pending_sends.empty() && to.credit > 0 && size < to.no_request_limit;
    }
    /// Whether the send's data may go with its envelope.
    static bool has_credit(const Endpoint& to, const Request& send) noexcept;
    [[nodiscard]] bool is_eager(const Endpoint& to, const Payload& payload) const noexcept;
    /// These two return true if the send is finished or under way, and false if it must wait.
    bool advance(Endpoint& to, Request& send) noexcept;
    bool send_eager(Endpoint& to, Request& send) noexcept;
    /// Has a short send's data copied to the host right behind the kernels. For any other send,
    /// notes which kernels it must wait for.
    void follow_kernels(const Endpoint& to, Request& send) const noexcept;
    bool holds_rts(Endpoint& to, Request& send) const noexcept;
    /// Pending until a short send's device data is on the host.
    Result fetch(Request& send) const noexcept;
    /// Writes an eager message of host memory into the lane. False if there is no room just now.
    bool write(Endpoint& to, const Envelope& envelope, const Payload& payload) noexcept;
    /// As write(), for a message that may share a packet with those that are queued behind it.
    bool gather(Endpoint& to, const Envelope& envelope, const Payload& payload) const noexcept;
    void push(Endpoint& to, const Envelope& envelope, const Payload& payload,
              std::uint64_t send) noexcept;
    void send_long(Endpoint& to, Request& send) noexcept;
    void defer(Endpoint& to, Request& send, Deferral deferral) noexcept;
    void send_rts(Endpoint& to, Request& send, bool readable, Deferral deferral) noexcept;
    static bool may_push(Endpoint& to, std::size_t size) noexcept;
    /// The path that the settings leave no choice about, if any.
    [[nodiscard]] std::optional<ShmPath> fixed_path() const noexcept;
    ShmPath choose_path(Endpoint& to, const Request& send) noexcept;
    ShmPath choose_path(Endpoint& to, Task& task, std::size_t size) const noexcept;
    void watch(Endpoint& endpoint) noexcept;
    int start_pending(Endpoint& to) noexcept;
    Outgoing& track(Endpoint& to, Request& send) noexcept;
    void end(Outgoing& outgoing, Outcome outcome) noexcept;

    Channel& channel_;
    const std::size_t no_request_limit_;
    std::size_t deferred_ = 0;  // requests for which is_deferred holds
    Table<Outgoing> outgoing_;
    std::vector<Endpoint*> sending_;  // those with pending sends, or in a burst
};

}  // namespace vrdma::matching
