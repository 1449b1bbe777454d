// The control thread's dealings with one peer: its routes' handshakes, and probes of its ports.
//
// Both sides run the same steps, so it does not matter who starts or whether both do. Each new
// queue pair on a route has a higher epoch, and a side kills its old one before it names the new.
// Word that a queue pair is dead may travel on any pair of ports, so a live one can carry it.
//
// An endpoint that has stalled probes its pairs of ports sooner than the device's retries end, so
// that those can stay long enough for a congested fabric. A Close is honoured unless RDMA is in
// flight, so a peer that computes holds no queue pair of ours for good.
#pragma once

#include <functional>

#include "lanes/verbs/connections/control.hpp"
#include "lanes/verbs/connections/retry.hpp"
#include "lanes/verbs/ports/control_port.hpp"

namespace vrdma::verbs {

static_assert(sizeof(ControlMessage) <= DatagramShape::longest_control);

/// What the handshakes with all peers share.
struct ControlContext {
    PeerId me;
    Millis timeout;
    std::size_t max_connections;
    std::function<void(ControlEvent)> publish;

    Address address{};
    std::array<ControlPort*, max_rails> ports{};
    /// The number of connection requests that are likely to be answered soon. It is limited, as
    /// more would only be dropped and sent again.
    unsigned young_requests = 0;
    Millis round_trip{};        // smoothed
    bool said_crowded = false;  // in this turn
};

class Handshake {
  public:
    Handshake(ControlContext& context, PeerId peer, const Address& address)
        : context_(context), peer_(peer), address_(address) {}

    void need(RouteKey key);
    /// The data path has released that connection, or found fault with it.
    void give_up(RouteKey key, std::uint32_t epoch, RouteEvent event);
    /// Finds the address handle for the data path's datagrams. The kernel's search can be slow, so
    /// the control thread does it.
    void find_path(PortPair pair);
    /// Finds out which of these pairs work. With `or_lose`, the peer is lost if none ever does.
    void probe(PairSet pairs, bool or_lose);
    /// Data has got through since the probe was sent, which is as good as an answer.
    void on_sign_of_life() noexcept { unanswered_since_.reset(); }
    /// Asks once on pairs that were silent, and tells only of those that answer.
    void retest(PairSet pairs);
    /// Our address has changed. Connections of the `moved` ports are no good any more.
    void on_own_change(RailSet moved);
    /// Takes this as the peer's address, if it is newer than the one that we have.
    void take_address(const Address& address);
    void on_message(const ControlMessage& message);
    /// Kills the connections, and makes no more.
    void end();
    /// Has service() tell the peer that this rank leaves, if the two have talked.
    void say_goodbye();
    [[nodiscard]] bool is_saying_goodbye() const noexcept { return goodbye_.has_value(); }

    /// Sends what is due. Returns when to call it again, or the maximum time if nothing is pending.
    Millis service(Millis time);
    [[nodiscard]] unsigned young_requests() const noexcept;
    /// Extends the peer's deadline by a time in which this thread could neither ask nor listen.
    void excuse(Millis absence);

    bool listed = false;  // among those that need service()

  private:
    using Kind = ControlMessage::Kind;

    struct Route {
        RouteKey key{};
        RouteState state = RouteState::idle;
        std::uint32_t epoch = 0;
        std::uint32_t fenced_epoch = 0;
        unsigned refusals = 0;  // in a row
        std::shared_ptr<Connection> connection{};
        Retry retry{};
    };
    struct Probe {
        PairSet asked;
        PairSet targets;  // those, and all others once they seem silent
        PairSet answered;
        Retry retry;
    };

    Route& route_for(RouteKey key);
    bool apply(Route& route, RouteEvent event);
    void discard(std::shared_ptr<Connection>& connection) const;
    void report(const Route& route);
    template <typename What>
    void tell(What what) {
        context_.publish(events::OfPeer{peer_, address_, std::move(what)});
    }
    void send(Kind kind, PortPair via, const Route* route = nullptr);
    [[nodiscard]] Millis first_pause() const noexcept;
    [[nodiscard]] Millis longest_pause() const noexcept;

    bool make_connection(Route& route, std::uint32_t epoch, bool incoming);
    bool to_rts(Route& route, const ConnectionEnd& other);
    void note_failure(const std::system_error& error);
    void on_route_message(Route& route, const ControlMessage& message, PortPair via);
    void on_close(Route& route, PortPair via);
    void on_request(Route& route, const ControlMessage& message, PortPair via, bool is_new);
    void on_timer(Route& route, Millis time);

    void drop_routes(const std::function<bool(PortPair)>& is_dead,
                     const std::function<bool(PortPair)>& is_down);
    void on_probe_reply(PortPair via);
    void on_probe_timer(Millis time);
    void finish_probe();
    [[nodiscard]] PairSet pairs_used() const;
    /// Returns as service() does.
    Millis repeat_goodbye(Millis time);

    ControlContext& context_;
    const PeerId peer_;
    Address address_;
    std::vector<Route> routes_;
    std::optional<Probe> probe_;
    std::optional<Retry> goodbye_;  // until it is answered
    PairSet retested_;
    PairSet paths_;                           // that the data path has asked for
    std::optional<PortPair> last_answer_;     // where it came
    std::optional<Millis> unanswered_since_;  // only while the data path waits
    std::optional<Millis> failing_since_;     // to make any connection
    std::string trouble_;                     // the last local failure, for the error message
    bool ended_ = false;
};

}  // namespace vrdma::verbs
