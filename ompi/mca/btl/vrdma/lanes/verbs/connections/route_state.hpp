// A route's name, its states, and the one table of its transitions. The control thread and the data
// path both follow it; docs/architecture.md draws it.
#pragma once

#include <array>
#include <optional>

#include "lanes/verbs/ports/pairing.hpp"

namespace vrdma::verbs {

/// A route is one queue pair's place: a pair of ports, and what the queue pair is for.
struct RouteKey {
    /// RDMA has routes of its own, so that it never waits behind a send with no receive buffer.
    /// Atomic operations do, as they cannot be repeated and so must outlast a stall. A bonded port
    /// has an RDMA route for each member.
    enum Slot : std::uint8_t { messages, atomics, first_rdma, slots = first_rdma + 4 };

    PortPair ports;
    std::uint8_t slot;

    bool operator==(const RouteKey&) const = default;
    [[nodiscard]] bool is_rdma() const noexcept { return slot >= first_rdma; }
};

enum class RouteState : std::uint8_t {
    idle,
    queued,      // for its turn to make a queue pair
    requesting,  // has one, and repeats a Request
    accepting,   // can receive, and repeats an Accept
    ready,       // can send too
    closing,     // is unused, and repeats a Close
    resetting,   // has killed its queue pair, and repeats a Reset
};

enum class RouteEvent : std::uint8_t {
    need,     // the data path has something for it
    admit,    // there is room for a queue pair
    release,  // the room is wanted for another
    fault,
    got_request,
    got_accept,
    got_ready,
    got_keep,    // the peer has work in flight on it
    got_closed,  // the peer has no queue pair of this epoch
};

struct Transition {
    RouteState from;
    RouteEvent event;
    RouteState to;
};

inline constexpr auto transitions = [] {
    using enum RouteState;
    using enum RouteEvent;
    return std::to_array<Transition>({
        {idle, need, queued},
        {idle, got_request, accepting},
        {queued, admit, requesting},
        {queued, got_request, accepting},
        {queued, fault, idle},
        {requesting, got_request, accepting},
        {requesting, got_accept, ready},
        {requesting, got_closed, queued},
        {requesting, fault, resetting},
        {accepting, got_accept, ready},
        {accepting, got_ready, ready},
        {accepting, got_closed, idle},
        {accepting, fault, resetting},
        {ready, release, closing},
        {ready, got_closed, idle},
        {ready, fault, resetting},
        {closing, got_keep, ready},
        {closing, got_closed, idle},
        {closing, fault, resetting},
        {resetting, got_closed, idle},
    });
}();

/// Empty if the event means nothing in that state, as a repeated datagram does.
constexpr std::optional<RouteState> after(RouteState state, RouteEvent event) {
    for (const Transition& transition : transitions) {
        if (transition.from == state && transition.event == event) {
            return transition.to;
        }
    }
    return std::nullopt;
}

constexpr bool has_queue_pair(RouteState state) {
    return state >= RouteState::requesting && state <= RouteState::closing;
}

constexpr bool can_receive(RouteState state) {
    return state >= RouteState::accepting && state <= RouteState::closing;
}

constexpr bool is_connecting(RouteState state) {
    return state >= RouteState::queued && state <= RouteState::accepting;
}

}  // namespace vrdma::verbs
