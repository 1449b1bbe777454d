// What control threads say to each other, and what each tells its own data path.
#pragma once

#include <memory>
#include <variant>

#include "lanes/verbs/connections/connection.hpp"
#include "lanes/verbs/ports/datagram_port.hpp"

namespace vrdma::verbs {

struct ControlMessage {
    enum class Kind : std::uint8_t {
        request,
        accept,
        ready,
        close,
        keep,
        reset,
        closed,
        refusal,  // as `closed`, for a cause that waiting will not mend
        probe,    // from here on they are not about a route
        probe_reply,
        leave,
        leave_reply,
    };

    std::uint64_t secret;  // of the addressee, which only the connected jobs know
    PeerId from;
    std::uint32_t version;
    std::uint32_t epoch;
    std::uint32_t known_generation;  // of the addressee's address
    Kind kind;
    RouteKey route;  // this and `via` are as the sender sees them
    PortPair via;    // it need not travel on the route that it is about
    std::array<std::uint8_t, 6> reserved;
    ConnectionEnd end;
    Address address;
};

namespace events {

struct RouteChanged {
    RouteKey key;
    RouteState state;
    std::shared_ptr<Connection> connection;  // if it can receive; all earlier ones are dead
    std::uint32_t fenced_epoch;              // the peer has killed its ends up to this one
};
struct Probed {
    PairSet answered;
    PairSet silent;
};
struct PathFound {
    PortPair ports;
    Path path;  // null if there is none
};
struct AddressChanged {};
struct Left {};
struct Lost {
    std::string why;
};

struct OfPeer {
    PeerId peer;
    Address address;
    std::variant<RouteChanged, Probed, PathFound, AddressChanged, Left, Lost> what;
};
struct OwnAddressChanged {
    Address address;
};
struct DeviceGone {
    Rail* rail;
};
struct PortFound {
    std::unique_ptr<Port> port;
};
/// A queue pair could not be made.
struct Crowded {
    bool out_of_memory;
};
/// The control thread has finished with this connection, so the data path may destroy it.
struct Discarded {
    std::shared_ptr<Connection> connection;
};
/// The rail's shared receive queue is running low.
struct FewReceives {
    Rail* rail;
};

}  // namespace events

using ControlEvent =
    std::variant<events::OfPeer, events::OwnAddressChanged, events::DeviceGone, events::PortFound,
                 events::Crowded, events::Discarded, events::FewReceives>;

}  // namespace vrdma::verbs
