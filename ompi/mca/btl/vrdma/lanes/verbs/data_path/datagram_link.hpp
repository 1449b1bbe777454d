// The way for packets to a peer that has no connection. A packet is cut into datagrams, and the
// peer answers with receipts that say which have arrived. Packets keep the numbers that they would
// have on a connection, so the two ways can take turns at any time.
//
// Data is sent again only when a receipt shows that it is missing while something later has
// arrived. A timeout just asks for a receipt. Those requests and the receipts go to a queue pair of
// their own, so they never take the buffers of a busy rank's data.
//
// Every sender may have a few datagrams in flight. The receiver lends it more in its receipts, as
// far as it has buffers. A short datagram that goes alone asks for no receipt, because a packet
// that comes back will acknowledge it for free.
#pragma once

#include <deque>

#include "lanes/verbs/data_path/congestion.hpp"
#include "lanes/verbs/data_path/datagram.hpp"
#include "lanes/verbs/data_path/routes.hpp"

namespace vrdma::verbs {

class DatagramLink;
class MessageQueue;

/// Bytes of a packet that are waiting to be sent, or are in flight as one datagram.
struct Segment {
    Segment* next;
    Bytes packet;
    std::uint32_t number;  // of the packet
    std::uint32_t offset;
    std::uint32_t size;
    std::uint32_t serial;
    Nanos sent;
    bool wants_receipt;
    bool is_in_window;
};

/// What the links to all peers share.
class DatagramContext {
  public:
    DatagramContext(const Services& its_services, const Rails& its_rails,
                    const Address& its_address);

    [[nodiscard]] bool has_work() const noexcept { return listed_ > 0; }
    /// Sends the receipts that are owed, the data that was waiting for room, and the requests that
    /// timeouts call for.
    void progress() noexcept;

    const Services& services;
    const Rails& rails;
    const Address& address;

  private:
    friend DatagramLink;

    struct OfRail {
        Congestion congestion;
        std::deque<DatagramLink*> blocked{};  // by the window or the send queue, in turn
        unsigned lent = 0;                    // receive buffers
    };

    std::vector<OfRail> of_rails_;
    std::vector<DatagramLink*> owing_;
    std::vector<DatagramLink*> timed_;  // those whose timeout cannot wait for a tick
    std::size_t listed_ = 0;            // entries in all of those lists
    Nanos next_timeout_{};
    Recycler<Segment> segments_;
};

class DatagramLink {
  public:
    /// `queue` need not have been constructed yet.
    DatagramLink(DatagramContext& context, const RemotePeer& peer, const MessageQueue& queue)
        : context_(context), peer_(peer), queue_(queue) {}
    DatagramLink(const DatagramLink&) = delete;
    DatagramLink& operator=(const DatagramLink&) = delete;
    ~DatagramLink();

    /// Whether both ranks take datagrams at all.
    [[nodiscard]] bool is_offered() const noexcept;
    /// Turns to that pair of ports or the peer's, and has the control thread find the path if that
    /// is new. Returns false if no datagram can go there.
    bool aim(Routes& routes, PortPair pair) noexcept;
    /// Returns whether that has opened the link.
    bool on_event(const events::PathFound& event) noexcept;
    /// Forgets the path after an address has changed, so that the next aim() looks it up again.
    void forget_path() noexcept;
    /// The pair of ports that datagrams go by, if there is one.
    [[nodiscard]] PairSet pairs() const noexcept { return pair_ ? *pair_ : PairSet{}; }
    /// Whether the peer's datagrams call for another aim().
    [[nodiscard]] bool is_astray() const noexcept {
        return !pair_ || (owes_receipt_ && !followed_.empty() && !followed_.has(*pair_));
    }
    [[nodiscard]] bool is_open() const noexcept { return path_ != nullptr; }

    /// Queues a packet for pump(). Its bytes must stay until it is acknowledged, or until clear().
    void add(Bytes packet, std::uint32_t number) noexcept;
    /// Sends as much as credit, the window and the send queue allow.
    void pump() noexcept;
    /// Forgets all that is waiting or in flight.
    void clear() noexcept;
    [[nodiscard]] bool is_empty() const noexcept { return backlog_ == 0 && in_flight_.empty(); }
    /// Whether enough is waiting to use all the credit that the peer could lend.
    [[nodiscard]] bool is_full() const noexcept { return backlog_ >= Receipt::span; }
    /// Asks for a receipt, unless one is to come anyway.
    void hurry() noexcept;

    /// Takes note of any datagram of the peer's, once the queue has done so. `is_repeat` is for
    /// data that had come before.
    void on_datagram(const Rail& rail, const Datagram& datagram, bool is_repeat) noexcept;
    void owe_receipt() noexcept;
    [[nodiscard]] bool owes_receipt() const noexcept { return owes_receipt_; }
    /// Sends the receipt that is owed, if it can.
    void send_receipt() noexcept;
    /// Called at each tick of the lane's clock. Returns whether there is more to do at the next.
    bool tick() noexcept;

    [[nodiscard]] bool has_heard() const noexcept { return has_heard_; }
    /// For how long datagrams have been in flight with none known to arrive.
    [[nodiscard]] Nanos stalled_for() const noexcept {
        return in_flight_.empty() ? Nanos{} : exact_now() - last_success_;
    }
    /// Whether the peer has meanwhile said many times that they are lost, so that it is not just
    /// busy.
    [[nodiscard]] bool is_losing() const noexcept { return losses_ >= 16; }

    /// Each datagram tells the peer of the first. The second is what the peer has last told us.
    bool wants_connection = false;
    bool peer_wants_connection = false;

  private:
    friend DatagramContext;

    [[nodiscard]] Rail& rail() const noexcept { return context_.rails[pair_->mine]; }
    [[nodiscard]] DatagramContext::OfRail& shared() const noexcept {
        return context_.of_rails_[pair_->mine];
    }
    template <typename List>
    void join(List& list, bool& is_listed) noexcept;
    template <typename List>
    void leave(List& list, bool& is_listed) noexcept;
    void post(DatagramHeader header, Bytes head, Bytes data) noexcept;

    [[nodiscard]] std::uint32_t datagrams_in(const Segment& segment) const noexcept;
    /// Whether a receipt for that serial would still tell of the oldest datagram in flight.
    [[nodiscard]] bool is_in_span(std::uint32_t serial) const noexcept;
    [[nodiscard]] bool has_credit() const noexcept;
    /// Returns false if the rail has no room for the rest. With `is_its_turn` it may pass the links
    /// that are blocked.
    bool send_waiting(bool is_its_turn) noexcept;
    void send_next(Nanos time) noexcept;
    void request_receipt(Nanos time) noexcept;
    void leave_window(Segment& segment) noexcept;
    /// Drops the segments of packets that have been acknowledged, whose buffers are gone.
    void drop_acknowledged() noexcept;
    void on_receipt(const Datagram& datagram) noexcept;
    void on_success(Nanos time) noexcept;
    [[nodiscard]] Nanos timeout(Nanos time) const noexcept;
    void set_timer(Nanos time, Nanos length) noexcept;
    void check_timer(Nanos time) noexcept;

    /// Returns whether the datagram follows right after the last.
    bool note_serial(std::uint16_t serial) noexcept;
    void lend(std::uint8_t rail, unsigned backlog) noexcept;

    DatagramContext& context_;
    const RemotePeer& peer_;
    const MessageQueue& queue_;
    Path path_;
    std::optional<PortPair> pair_;
    PairSet followed_;  // the pair that aim() prefers, if any
    bool is_possible_ = false;
    bool has_heard_ = false;  // so the peer has our address

    // As the sender.
    Queue<Segment> lost_;  // which go before those that are waiting
    Queue<Segment> waiting_;
    Queue<Segment> in_flight_;
    Nanos due_{};
    Nanos asked_at_{};  // when `awaited_` was sent
    Nanos last_success_{};
    std::uint32_t longest_data_ = 0;  // in one datagram
    std::uint32_t backlog_ = 0;       // the datagrams that `lost_` and `waiting_` will make
    std::uint32_t serial_ = 0;
    std::uint32_t awaited_ = 0;       // the last serial that has asked for a receipt
    std::uint32_t acknowledged_ = 0;  // the queue's, at the last drop_acknowledged()
    std::uint8_t flying_ = 0;         // the length of `in_flight_`
    std::uint8_t borrowed_ = 0;
    std::uint8_t timeouts_ = 0;  // in a row
    bool awaits_receipt_ = false;
    std::uint8_t losses_ = 0;  // in a row

    // As the receiver.
    std::uint64_t arrived_ = 0;
    std::uint16_t newest_ = 0;
    std::uint16_t newest_at_tick_ = 0;
    std::uint8_t lent_ = 0;
    std::uint8_t lender_ = 0;  // the rail
    bool owes_receipt_ = false;

    // Whether it is on each of the context's lists.
    bool is_blocked_ = false;
    bool is_owing_ = false;
    bool is_timed_ = false;
};

}  // namespace vrdma::verbs
