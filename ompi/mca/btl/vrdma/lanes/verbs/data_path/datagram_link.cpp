#include "lanes/verbs/data_path/datagram_link.hpp"

namespace vrdma::verbs {
namespace {

// After each so many messages to or from a peer, we judge whether it has earned a connection.
constexpr std::uint32_t messages_in_a_round = 16;
// A rank with more equally busy peers than this connects to none of them.
constexpr std::size_t most_frequent_peers = 32;

}  // namespace

std::optional<Datagram> Datagram::open(Bytes bytes, std::uint64_t secret) noexcept {
    const auto header = decode_front<DatagramHeader>(bytes);
    if (!header || header->secret != secret ||
        std::max(header->via.mine, header->via.theirs) >= max_rails) {
        return std::nullopt;
    }
    Datagram datagram{*header, std::nullopt, bytes.subspan(sizeof(DatagramHeader))};
    if ((header->flags & DatagramHeader::has_address) != 0) {
        datagram.address = decode_front<Address>(datagram.packet);
        if (!datagram.address || datagram.address->port_count > max_rails) {
            return std::nullopt;
        }
        datagram.packet = datagram.packet.subspan(sizeof(Address));
    }
    return datagram;
}

bool DatagramLink::aim(Routes& routes, PortPair pair) noexcept {
    for (const PortPair followed : followed_& routes.healthy()) {
        pair = followed;
    }
    if (pair_ != pair) {
        const PortAddress& theirs = peer_.address.ports[pair.theirs];
        const unsigned mtu = std::min(context_.address.ports[pair.mine].mtu, theirs.mtu) & 7U;
        pair_ = pair;
        path_.reset();
        is_possible_ = rail().datagrams != nullptr && theirs.message_qp != 0 && mtu > 0;
        if (is_possible_) {
            max_packet_ =
                std::min<std::size_t>(128U << mtu, DatagramShape::longest_message) - overhead;
            routes.submit([pair](Handshake& handshake) { handshake.find_path(pair); });
        }
    }
    return is_possible_;
}

void DatagramLink::on_event(const events::PathFound& event) noexcept {
    if (pair_ == event.ports && is_possible_) {
        path_ = event.path;
        is_possible_ = path_ != nullptr;
    }
}

void DatagramLink::forget_path() noexcept {
    followed_ = {};
    pair_.reset();
    path_.reset();
}

void DatagramLink::post(Bytes packet, std::uint32_t immediate) noexcept {
    const auto flags = static_cast<std::uint16_t>((has_heard_ ? 0 : DatagramHeader::has_address) |
                                                  (wants_ ? DatagramHeader::wants_connection : 0));
    const DatagramHeader header{peer_.address.secret, context_.services.me, immediate, flags,
                                *pair_};
    rail().counters.sends.add(packet.size());
    rail().datagrams->send(
        path_, peer_.address.ports[pair_->theirs].message_qp,
        {encode(header), has_heard_ ? Bytes{} : encode(context_.address), packet});
}

void DatagramLink::on_datagram(const DatagramHeader& header, bool is_repeat) noexcept {
    followed_ = is_repeat ? PortPair{header.via.theirs, header.via.mine} : followed_;
    has_heard_ = true;
    peer_wants_ = (header.flags & DatagramHeader::wants_connection) != 0;
}

void DatagramLink::count_message() noexcept {
    if (messages_++ == 0) {
        all_at_mark_ = context_.messages;
    }
    ++context_.messages;
    if (messages_ < messages_in_a_round || !pair_) {
        return;
    }
    // Half of the room stays free for long messages, which cannot do without connections.
    const std::size_t room =
        std::min<std::size_t>(rail().caps.max_connections, context_.max_connections) / 2;
    wants_ = rail().queue_pairs < room &&
             context_.messages - all_at_mark_ <= messages_ * std::min(room, most_frequent_peers);
    messages_ = 0;
}

}  // namespace vrdma::verbs
