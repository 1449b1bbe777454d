// The way for packets to a peer that has no connection: each goes as one datagram. MessageQueue
// numbers, acknowledges and repeats them, so the two ways can take turns at any time.
//
// A pair of ranks has earned a connection once each finds that the other has a good share of its
// datagrams, and has room for one. So neither an all-to-all nor the root of a gather connects.
#pragma once

#include "lanes/verbs/data_path/routes.hpp"

namespace vrdma::verbs {

/// The sender's Address may follow, and then a packet as it would go on a connection.
struct DatagramHeader {
    enum Flags : std::uint16_t { has_address = 1, wants_connection = 2 };

    std::uint64_t secret;  // of the addressee, which only the connected jobs know
    PeerId from;
    std::uint32_t immediate;
    std::uint16_t flags;
    PortPair via;  // as the sender sees it
};

struct Datagram {
    /// Empty unless it is well formed, and has this secret.
    static std::optional<Datagram> open(Bytes bytes, std::uint64_t secret) noexcept;

    DatagramHeader header;
    std::optional<Address> address;
    Bytes packet;
};

/// What the links to all peers share.
struct DatagramContext {
    const Services& services;
    const Rails& rails;
    const Address& address;
    std::size_t max_connections;
    std::uint64_t messages = 0;  // sent and received
};

class DatagramLink {
  public:
    DatagramLink(DatagramContext& context, const RemotePeer& peer)
        : context_(context), peer_(peer) {}

    /// Turns to that pair of ports or the peer's, and has the control thread find the path if that
    /// is new. Returns false if no datagram can go there.
    bool aim(Routes& routes, PortPair pair) noexcept;
    void on_event(const events::PathFound& event) noexcept;
    /// Forgets the path after an address has changed, so that the next aim() looks it up again.
    void forget_path() noexcept;
    /// The pair of ports that datagrams go by, if there is one.
    [[nodiscard]] PairSet pairs() const noexcept { return pair_ ? *pair_ : PairSet{}; }

    /// Whether a packet of this size is short enough, as far as is known before aim().
    [[nodiscard]] bool fits(std::size_t size) const noexcept { return size <= max_packet_; }
    [[nodiscard]] bool can_post(std::size_t size) const noexcept {
        return path_ != nullptr && fits(size) && rail().datagrams->has_room();
    }
    /// How many datagrams may be unacknowledged. Call this only if the link can post.
    [[nodiscard]] unsigned window() const noexcept { return rail().caps.datagram_window; }
    void post(Bytes packet, std::uint32_t immediate) noexcept;

    /// A repeated datagram shows that our acknowledgements may be getting lost, so they then go
    /// back on the pair of ports that it came by.
    void on_datagram(const DatagramHeader& header, bool is_repeat) noexcept;
    /// A message has gone or come for the first time.
    void count_message() noexcept;
    [[nodiscard]] bool has_heard() const noexcept { return has_heard_; }
    [[nodiscard]] bool has_earned_connection() const noexcept { return wants_ && peer_wants_; }
    /// Resets the count, so that if this connection is closed, the peer must earn another.
    void on_connection() noexcept {
        wants_ = peer_wants_ = false;
        messages_ = 0;
    }

  private:
    static constexpr std::size_t overhead = sizeof(DatagramHeader) + sizeof(Address);

    [[nodiscard]] Rail& rail() const noexcept { return context_.rails[pair_->mine]; }

    DatagramContext& context_;
    const RemotePeer& peer_;
    Path path_;
    std::uint64_t all_at_mark_ = 0;  // the context's count, when this one's round began
    std::uint32_t max_packet_ = DatagramShape::longest_message - overhead;
    std::uint32_t messages_ = 0;
    std::optional<PortPair> pair_;
    PairSet followed_;  // the pair that aim() prefers, if any
    bool is_possible_ = false;
    bool has_heard_ = false;  // so the peer has our address
    bool wants_ = false;      // a connection
    bool peer_wants_ = false;
};

}  // namespace vrdma::verbs
