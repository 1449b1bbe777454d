// The routes to one peer as the data path sees them, and the choice among them.
#pragma once

#include <list>

#include "lanes/verbs/connections/connector.hpp"

namespace vrdma::verbs {

/// The data path's view of a route. Its state follows the control thread's, except after an event
/// that the data path itself has caused.
struct Route {
    explicit Route(RouteKey its_key) : key(its_key) {}

    [[nodiscard]] bool is_ready() const noexcept { return state == RouteState::ready; }
    /// Whether it has been chosen for large transfers, and is ready or soon will be.
    [[nodiscard]] bool takes_a_share() const noexcept { return weight > 0; }

    const RouteKey key;
    RouteState state = RouteState::idle;
    Connection* connection = nullptr;  // if it can receive
    std::uint32_t dead_epoch = 0;      // that of the last connection that we gave up
    std::uint32_t fenced_epoch = 0;    // the peer has killed its ends up to this one
    Millis changed = now();            // when it was last needed, became ready, or failed
    bool has_worked = false;
    std::string failure;  // how it failed here, until it is ready again or has been warned of
    /// Connections in a row that failed young. A route that connects but carries nothing would
    /// stall each large transfer, so it rests, for longer each time.
    unsigned strikes = 0;
    std::uint32_t progress_at_check = 0;

    unsigned weight = 0;  // its speed, for RDMA
    Queue<Piece> waiting;
    std::size_t load = 0;  // bytes waiting and in flight
    /// Writes that failed on connections up to `dead_epoch`. They may yet land, and so must not be
    /// repeated until the peer has killed its end.
    Queue<Piece> awaiting_peer_reset;
};

/// What earlier peers have shown of the pairs of our ports and theirs. Nodes are cabled alike, so a
/// pair that has been silent and has never worked is not tried first with a new peer.
class PairHistory {
  public:
    void note(const Address& theirs, PairSet answered, PairSet silent) noexcept;
    [[nodiscard]] PairSet suspects(const Address& theirs) const noexcept;

    /// Due when one of the peers may try the suspects again.
    Ticker retest{Millis(5000)};

  private:
    static std::uint64_t bit_of(const Address& theirs, PortPair pair) noexcept {
        return std::uint64_t{1} << (theirs.ports[pair.theirs].ordinal % 64U);
    }

    // For each rail, a bit for each ordinal.
    std::array<std::uint64_t, max_rails> worked_{};
    std::array<std::uint64_t, max_rails> silent_{};
};

/// A peer over verbs. It gets an endpoint only at its first use.
struct RemotePeer : Peer {
    RemotePeer(Lane& its_lane, PeerId its_id, const Address& its_address)
        : Peer(its_lane, its_id), address(its_address) {
        for_atomics = this;
    }

    Address address;
};

class Routes : public std::list<Route> {
  public:
    Routes(Connector& connector, PeerId me, const Address& mine, const RemotePeer& peer,
           PairSet silent);

    /// Null if there is none yet.
    Route* find(RouteKey key) noexcept;
    Route& at(RouteKey key) noexcept;
    /// Has the control thread connect it, unless it is on its way to a connection or from one.
    Route& need(RouteKey key) noexcept;
    /// Has the control thread take the route's connection through that event.
    void order_end(const Route& route, RouteEvent event) noexcept;
    void submit(std::function<void(Handshake&)> task) noexcept {
        connector_.submit(peer_.id, peer_.address, std::move(task));
    }

    /// Chooses the pairs afresh, after a change to an address.
    void choose() noexcept;
    /// Sets the weights, and chooses afresh if a pair has fallen silent or ended its rest.
    void update() noexcept;

    /// The pairs that are to carry data, and those that would if all were well.
    [[nodiscard]] PairSet chosen() const noexcept { return chosen_; }
    [[nodiscard]] PairSet preferred() const noexcept { return preferred_; }
    /// Pairs that could talk, with both ports up, that have not been seen to fail.
    [[nodiscard]] PairSet healthy() const noexcept { return allowed_; }
    /// The best of those: the nearest, of those that are not slow. `among` is not empty.
    [[nodiscard]] PortPair best(PairSet among) const noexcept;
    [[nodiscard]] bool is_better(PortPair one, PortPair other) const noexcept {
        return cost(one) < cost(other);
    }
    /// The number of RDMA routes that the pair is to have.
    [[nodiscard]] unsigned members(PortPair pair) const noexcept;

    PairSet silent;

  private:
    using Cost = std::tuple<bool, bool, int, unsigned>;
    [[nodiscard]] Cost cost(PortPair pair) const noexcept;
    [[nodiscard]] unsigned speed(PortPair pair) const noexcept {
        return speed_between(mine_.ports[pair.mine], peer_.address.ports[pair.theirs]);
    }
    [[nodiscard]] PairSet allow() const noexcept;
    void weigh() noexcept;

    Connector& connector_;
    const PeerId me_;
    const Address& mine_;
    const RemotePeer& peer_;
    PairSet up_;
    PairSet allowed_;
    PairSet chosen_;
    PairSet preferred_;
    unsigned top_speed_ = 0;
};

}  // namespace vrdma::verbs
