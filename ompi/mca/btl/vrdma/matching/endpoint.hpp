// The matching layer's state for one peer. It is made when the first message goes either way.
#pragma once

#include <map>
#include <unordered_map>

#include "core/clock.hpp"
#include "matching/path_chooser.hpp"
#include "matching/queues.hpp"

namespace vrdma::matching {

/// A send that waits to hear from its receiver, or is pushing the data that it asked for.
struct Outgoing : Link<0> {
    std::uint64_t id = 0;
    Request* request = nullptr;
    Endpoint* endpoint = nullptr;
    Memory* memory = nullptr;  // if the receiver may read it
    bool is_long = false;      // and not just synchronous
    std::size_t asked = 0;
    std::size_t pushed = 0;
};

/// A receive that has matched an Rts.
struct Incoming : Link<0>, rma::Transfer {
    Request* request = nullptr;
    std::uint64_t send = 0;
    std::size_t arrived = 0;  // in Data messages
};

/// An eager message of which a Tail is still due. It goes into `receive`, or else into `message`.
struct Assembly {
    Head head{};
    Request* receive = nullptr;
    Message::Owner message;
    Context* context = nullptr;  // of `message`; null once it has been closed
    std::size_t missing = 0;
};

struct Endpoint {
    Endpoint(Peer& its_peer, std::int64_t its_credit) : peer(its_peer), credit(its_credit) {}

    Peer& peer;

    // As its sender.
    std::int64_t credit;          // an envelope may go while this is above 0
    List<Request> pending_sends;  // sends that wait for credit or for room, in order
    Millis pending_since{};       // when the first of them came to the front
    unsigned fetched_ahead = 0;   // of those, since the front last moved
    List<Outgoing> pushing;       // those that owe Data, in order
    bool said_stalled = false;    // since the last CreditReturn
    bool sending = false;         // it is on the Sender's list
    bool in_burst = false;        // a long message has gone to it since the last progress
    std::map<unsigned, PathChooser> choosers;  // by the bit width of the size

    // As its receiver.
    std::int64_t owed = 0;  // credit to return; below 0 after a loan
    bool stalled = false;   // it has said so, and has had no CreditReturn since
    Assembly assembly;
    List<Incoming> awaiting;  // receives that wait for Data, in order
    std::unordered_map<std::uint32_t, GlobalName> aliases;
};

inline Endpoint& endpoint_of(const Peer& peer) noexcept {
    assert(peer.endpoint != nullptr);
    return *static_cast<Endpoint*>(peer.endpoint);
}

}  // namespace vrdma::matching
