// The sending side: envelopes in order, with the data that credit allows.
//
// A send above the eager limit ends only once it has been matched, whichever path its data takes.
#pragma once

#include "matching/channel.hpp"
#include "matching/context.hpp"
#include "matching/table.hpp"

namespace vrdma::matching {

/// What the caller knows about a send.
struct Manner {
    Haste haste = Haste::at_once;
    /// The peer is busy with its own send, and so gains nothing from getting this one in pieces.
    bool is_exchange = false;
    /// It need not wait for the match: its receive is sure to come, as a collective's is, or it is
    /// buffered.
    bool may_end_unmatched = false;
    /// The caller sends to no other peer, so this data is all that would wait for a reader.
    bool has_one_destination = false;
    bool must_go = false;  // as a copy in the backlog, if the lane has no room
};

class Sender {
  public:
    explicit Sender(Channel& channel) : channel_(channel) {}

    /// Sends a standard message of host memory with no request, if all of it can go now. If it
    /// `is_short`, it has no gaps and is at most a short_message, and so never goes in pieces.
    template <bool is_short>
    [[gnu::always_inline]] bool send_now(Endpoint& to, Envelope envelope, const Payload& payload,
                                         Manner manner) const noexcept {
        assert(!is_short || (payload.is_plain() && payload.size <= short_message));
        if (!to.pending_sends.empty() || !has_credit(to, payload.size)) {
            return false;
        }
        // What fits a line of a ring is eager under any limit.
        if ((is_short && sizeof envelope + payload.size <= Port::longest) ||
            is_eager(to, payload)) {
            return write<is_short>(to, envelope, payload, 0, manner);
        }
        return !is_short && manner.may_end_unmatched && push_now(to, envelope, payload, manner);
    }
    /// Whether share() can send so much to that peer now. It must be of this node.
    [[nodiscard]] bool may_share(Endpoint& to, std::size_t size) const noexcept;
    /// Sends host memory to all of those peers, and writes it only once. Their receives are sure to
    /// be posted.
    void share(std::span<Endpoint* const> readers, Envelope envelope,
               const Payload& data) const noexcept {
        push(readers, {envelope, 0}, data);
        for (Endpoint* to : readers) {
            debit(*to, data.size, 0);
        }
    }
    void start(Endpoint& to, Request& send) noexcept;

    /// These return false for a malformed message.
    bool on_fin(Endpoint& from, const Fin& fin) noexcept;
    static bool on_credit_return(Endpoint& from, const CreditReturn& credit_return) noexcept;
    /// The peer has begun to send a long message. If that crosses sends to it, this burst of them
    /// is an exchange, and the next one is likely to be.
    static void on_long_message(Endpoint& from) noexcept {
        from.exchanges_expected = from.outgoing > 0 ? 2 : from.exchanges_expected;
    }
    /// The program is blocked in a deferred send to this peer.
    void say_stalled(Endpoint& to) noexcept;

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
    [[gnu::always_inline]] static bool has_credit(const Endpoint& to, std::size_t size) noexcept {
        return to.credit > 0 && (size <= short_message || !to.short_only);
    }
    /// Whether the send's data may go with its envelope.
    static bool has_credit(const Endpoint& to, const Request& send) noexcept;
    static bool is_eager(const Endpoint& to, const Payload& payload) noexcept {
        return payload.size <= to.protocols.row_for(payload).longest_eager;
    }
    /// Whether a long message that its row would have copied twice is better read just now.
    [[nodiscard]] bool is_better_read(const Endpoint& to, const Payload& payload,
                                      Manner manner = {}) const noexcept;
    /// Tells the endpoint's chooser of a long message, if that had a say in its path.
    void note_long(Endpoint& to, const Payload& payload) const noexcept;
    bool push_now(Endpoint& to, Envelope envelope, const Payload& payload,
                  Manner manner) const noexcept;

    /// Writes an envelope with all of its data, and debits the credit for that. Unless `send` is 0,
    /// a Fin is due at the match. False if there is no room just now.
    template <bool is_short = false>
    [[gnu::always_inline]] bool write(Endpoint& to, Envelope envelope, const Payload& data,
                                      std::uint64_t send, Manner manner) const noexcept {
        const Synchronous head{envelope, send};
        const Bytes bytes(data.base, data.size);
        const bool has_gone =
            (data.layout == nullptr && !traces_ &&
             (send == 0 ? to.peer.try_send(tag::eager, encode(envelope), bytes)
                        : to.peer.try_send(tag::synchronous, encode(head), bytes))) ||
            (is_short ? pass_short(to.peer, envelope, bytes, manner.haste)
                      : pass_to_lane(to, head, data, manner));
        if (has_gone) {
            debit(to, data.size, send);
        }
        return has_gone;
    }
    [[gnu::always_inline]] static void debit(Endpoint& to, std::size_t size,
                                             std::uint64_t send) noexcept {
        to.credit -= credit_for(size, send != 0);
    }
    [[gnu::noinline]] bool pass_short(Peer& peer, Envelope envelope, Bytes data,
                                      Haste haste) const noexcept;
    bool pass_to_lane(Endpoint& to, const Synchronous& head, const Payload& data,
                      Manner manner) const noexcept;
    /// Writes the data in pieces, each of them once for all of those peers.
    [[gnu::noinline]] void push(std::span<Endpoint* const> readers, const Synchronous& first,
                                const Payload& data) const noexcept;
    /// These two return true if the send is finished or under way, and false if it must wait.
    bool advance(Endpoint& to, Request& send) noexcept;
    bool send_eager(Endpoint& to, Request& send) noexcept;
    void send_long(Endpoint& to, Request& send) noexcept;
    /// Has a short send's data copied to the host right behind the kernels. For any other send,
    /// notes which kernels it must wait for.
    void follow_kernels(const Endpoint& to, Request& send) const noexcept;
    bool holds_rts(Endpoint& to, Request& send) const noexcept;
    /// Pending until a short send's device data is on the host.
    Result read_back(Request& send) const noexcept;
    void defer(Endpoint& to, Request& send, Deferral deferral) noexcept;
    void send_rts(Endpoint& to, Request& send, Way way, Deferral deferral) noexcept;
    int start_pending(Endpoint& to) noexcept;
    Outgoing& track(Endpoint& to, Request& send) noexcept;
    void end(Outgoing& outgoing, Outcome outcome) noexcept;

    Channel& channel_;
    const bool traces_ = channel_.settings.trace;
    std::size_t deferred_ = 0;  // requests for which is_deferred holds
    Table<Outgoing> outgoing_;
    std::vector<Endpoint*> sending_;  // those with pending sends
};

}  // namespace vrdma::matching
