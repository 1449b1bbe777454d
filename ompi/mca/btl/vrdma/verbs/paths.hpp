// The routes to one peer as the data path sees them, and the choice among them.
#pragma once

#include <vector>

#include "verbs/handshake.hpp"

namespace vrdma::verbs {

struct Path : RouteState {
    Path(Route its_route, Rail& its_rail, const PortAddress& its_far_end)
        : route(its_route), rail(its_rail), far_end(its_far_end) {}

    const Route route;
    Rail& rail;
    const PortAddress& far_end;

    std::uint32_t dead_epoch = 0;   // that of the last connection that we gave up; 0 if none
    Millis changed = now();         // when `usable` last did
    const char* failure = nullptr;  // how it failed here, until it is usable again
    /// Connections in a row that failed young. A path that connects but carries nothing would stall
    /// each large transfer, so it rests, for longer each time.
    unsigned strikes = 0;

    /// Its share of large transfers: its speed, or 0 while it is down or resting.
    unsigned weight = 0;
    Queue<Piece> waiting;
    std::size_t load = 0;  // bytes waiting and in flight
    /// Writes that failed on connections up to `dead_epoch`. They may yet land, and so must not be
    /// repeated until the peer has killed its end.
    Queue<Piece> doubtful;
};

class Paths : public std::vector<Path> {
  public:
    Paths(Rails& rails, const Card& mine, const Card& theirs, bool i_am_first);

    /// Sets the weights.
    void weigh() noexcept;
    /// The path for messages: the nearest, then the fastest. Null if none is usable.
    Path* best() noexcept;
    /// The usable path that would be done soonest with `size` more bytes, or null.
    Path* soonest(std::size_t size) noexcept;
    /// "PORT to ADDRESS" for each.
    [[nodiscard]] std::string names() const;
};

std::string name_of(const Path& path);

}  // namespace vrdma::verbs
