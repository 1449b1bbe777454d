// The sending side: envelopes in order and within credit, and the data that a receiver asks for.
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
    [[gnu::always_inline]] bool send_short(Endpoint& to, Envelope envelope,
                                           Bytes data) const noexcept {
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
    [[gnu::always_inline]] bool send_without_ring(Endpoint& to, Envelope envelope,
                                                  Bytes data) const noexcept {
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
    static bool on_credit_return(Endpoint& from, const CreditReturn& credit_return) noexcept;

    /// Long sends are not idle, so that a dead receiver is noticed.
    [[nodiscard]] bool idle() const noexcept { return sending_.empty() && outgoing_.empty(); }
    int progress() noexcept;
    void list_peers(std::vector<Peer*>& peers) noexcept;
    template <typename Visit>
    void for_each_outgoing(Visit visit) {
        outgoing_.for_each(visit);
    }
    /// Fails the sends to a peer that was lost.
    void abandon(Endpoint& endpoint) noexcept;

  private:
    [[nodiscard]] bool may_send_now(const Endpoint& to, std::size_t size) const noexcept {
        return to.pending_sends.empty() && to.credit > 0 && size < no_request_limit_;
    }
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
    void send_rts(Endpoint& to, Request& send, bool readable) noexcept;
    ShmPath choose_path(Endpoint& to, const Request& send) noexcept;
    void watch(Endpoint& endpoint) noexcept;
    int start_pending(Endpoint& to) noexcept;
    int push(Endpoint& to) noexcept;
    Outgoing& track(Endpoint& to, Request& send) noexcept;
    void end(Outgoing& outgoing, Outcome outcome) noexcept;

    Channel& channel_;
    /// Sends below this size need no request. 0 when tracing, as they write no trace.
    const std::size_t no_request_limit_;
    Table<Outgoing> outgoing_;
    std::vector<Endpoint*> sending_;  // those with sends held or Data owed
};

}  // namespace vrdma::matching
