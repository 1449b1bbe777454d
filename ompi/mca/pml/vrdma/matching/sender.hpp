// The sending side: envelopes in order, and data that credit allows or that a receiver asks for.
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

    /// Sends a standard message of host memory if all of it can go now, in one piece.
    bool send_now(Endpoint& to, const Envelope& envelope, Bytes data) noexcept;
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

    /// Inlined send_now(), for a peer with no ring, as on verbs.
    [[gnu::always_inline]] static bool send_without_ring(Endpoint& to, Envelope envelope,
                                                         Bytes data) noexcept {
        Peer& peer = to.peer;
        if (peer.ring != nullptr || !may_send_now(to, data.size()) || !peer.backlog.empty() ||
            peer.lost || sizeof(Head) + data.size() > peer.max_message ||
            !peer.lane.send(peer, tag::eager, encode(envelope), data)) {
            return false;
        }
        to.credit -= cost_of(data.size());
        return true;
    }

    void start(Endpoint& to, Request& send) noexcept;
    [[nodiscard]] bool fits_eager_limit(const Payload& payload) const noexcept;

    /// These return false for a malformed message.
    bool on_cts(Endpoint& from, const Cts& cts) noexcept;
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
    /// The next piece of a payload that is cut up, of which `end` bytes are to go.
    static Piece next_piece(const Endpoint& to, const Payload& payload, std::size_t offset,
                            std::size_t end) noexcept;
    [[nodiscard]] bool is_eager(const Endpoint& to, const Payload& payload) const noexcept;
    static bool may_hold_up_others(Endpoint& to, const Request& send) noexcept;
    /// These four return true if the send is finished or under way, and false if it must wait.
    bool advance(Endpoint& to, Request& send) noexcept;
    bool send_eager(Endpoint& to, Request& send) noexcept;
    bool send_pieces(Endpoint& to, Request& send) noexcept;
    bool send_long(Endpoint& to, Request& send) noexcept;
    void defer(Endpoint& to, Request& send, Deferral deferral) noexcept;
    void send_rts(Endpoint& to, Request& send, bool readable, Deferral deferral) noexcept;
    /// The receiver has answered this send, so it no longer waits for credit.
    void note_answer(Outgoing& outgoing) noexcept;
    ShmPath choose_path(Endpoint& to, const Request& send) noexcept;
    void watch(Endpoint& endpoint) noexcept;
    int start_pending(Endpoint& to) noexcept;
    int push(Endpoint& to) noexcept;
    Outgoing& track(Endpoint& to, Request& send) noexcept;
    void end(Outgoing& outgoing, Outcome outcome) noexcept;

    Channel& channel_;
    const std::size_t no_request_limit_;
    std::size_t deferred_ = 0;  // requests for which is_deferred holds
    Table<Outgoing> outgoing_;
    std::vector<Endpoint*> sending_;  // those with sends held or Data owed
};

}  // namespace vrdma::matching
