// What travels between two ranks that have no connection: packets, whole or in parts, the receipts
// for those, and requests for a receipt.
#pragma once

#include <optional>

#include "lanes/verbs/ports/address.hpp"

namespace vrdma::verbs {

/// The sender's Address may follow. Then comes what the kind says.
struct DatagramHeader {
    enum Kind : std::uint8_t {
        whole,    // a packet, as it would go on a connection
        part,     // a DatagramPart, and those bytes of a packet
        request,  // nothing: it only asks for a receipt
        receipt,  // a Receipt
    };

    std::uint64_t secret;  // of the addressee, which only the connected jobs know
    PeerId from;
    /// The packet's number. In a receipt, that of the next packet that its sender expects.
    std::uint32_t number;
    /// Counts data and requests, so a repeated part has a new one. A receipt has the newest serial
    /// that has arrived.
    std::uint16_t serial;
    std::uint8_t backlog;  // how many more the sender has waiting
    std::uint8_t kind : 2;
    std::uint8_t port : 2;  // the sender's
    std::uint8_t has_address : 1;
    std::uint8_t wants_receipt : 1;  // at once
    std::uint8_t wants_connection : 1;
    std::uint8_t reserved : 1;
};
static_assert(sizeof(DatagramHeader) == 24 && max_rails == 4);

struct DatagramPart {
    std::uint32_t offset;
    std::uint32_t total;  // the size of the packet
};

struct Receipt {
    /// A receipt tells of this many datagrams, so no more may be in flight to one peer.
    static constexpr unsigned span = 64;

    std::uint64_t arrived;  // bit n is for the serial that is n before the header's
    std::uint32_t loan;     // receive buffers for the peer, beyond those that every sender has
    std::uint32_t reserved;
};

struct Datagram {
    /// Empty unless it is well formed, and has this secret.
    static std::optional<Datagram> open(Bytes bytes, std::uint64_t secret) noexcept;

    DatagramHeader header;
    std::optional<Address> address;
    Receipt receipt;
    DatagramPart part;  // where `data` lies in its packet
    Bytes data;
};

}  // namespace vrdma::verbs
