#include "verbs/paths.hpp"

#include <algorithm>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// First connections come up one after another. For this long, a large transfer keeps a share for
// those that have not yet.
constexpr Millis time_to_connect = 1s;

bool resting(const Path& path) {
    return path.strikes >= 2 && now() - path.changed < 1s * (1U << std::min(path.strikes, 6U));
}

bool connecting(const Path& path) {
    return !path.usable && !path.route.spare && path.dead_epoch == 0 && !path.rail.down &&
           now() - path.changed < time_to_connect;
}

int distance(const Path& path) {
    return path.rail.distance + path.far_end.distance;
}

template <typename Cost>
Path* cheapest(Paths& paths, Cost cost) {
    Path* found = nullptr;
    for (Path& path : paths) {
        if (path.usable && path.weight > 0 && (found == nullptr || cost(path) < cost(*found))) {
            found = &path;
        }
    }
    return found;
}

}  // namespace

Paths::Paths(Rails& rails, const Card& mine, const Card& theirs, bool i_am_first) {
    const std::vector<Route> routes = routes_between(mine, theirs, i_am_first);
    reserve(routes.size());
    for (const Route route : routes) {
        emplace_back(route, rails[route.mine], theirs.ports[route.theirs]);
    }
}

void Paths::weigh() noexcept {
    const bool can_rest =
        std::ranges::any_of(*this, [](const Path& path) { return path.usable && !resting(path); });
    std::array<bool, max_routes> counts{};
    std::array<unsigned, max_rails> sharing_mine{};
    std::array<unsigned, max_rails> sharing_theirs{};
    for (std::size_t i = 0; i < size(); ++i) {
        const Path& path = (*this)[i];
        counts[i] = path.usable ? !(can_rest && resting(path)) : connecting(path);
        sharing_mine[path.route.mine] += counts[i] ? 1 : 0;
        sharing_theirs[path.route.theirs] += counts[i] ? 1 : 0;
    }
    for (std::size_t i = 0; i < size(); ++i) {
        Path& path = (*this)[i];
        constexpr unsigned scale = 12;  // divides by any number of rails
        path.weight =
            !counts[i]
                ? 0
                : std::max(
                      1U, std::min(scale * path.rail.port.speed() / sharing_mine[path.route.mine],
                                   scale * path.far_end.speed / sharing_theirs[path.route.theirs]));
    }
}

Path* Paths::best() noexcept {
    // A management network can be the nearest, so no port of under half the top speed is chosen.
    unsigned top = 0;
    for (const Path& path : *this) {
        top = std::max(top, path.usable ? path.weight : 0);
    }
    return cheapest(*this, [top](const Path& path) {
        return std::tuple(2 * path.weight < top, distance(path), top - path.weight);
    });
}

Path* Paths::soonest(std::size_t size) noexcept {
    return cheapest(*this, [size](const Path& path) {
        return std::pair(static_cast<double>(path.load + size) / path.weight, distance(path));
    });
}

std::string name_of(const Path& path) {
    return path.rail.port.name + " to " + to_string(path.far_end);
}

std::string Paths::names() const {
    std::string text;
    for (const Path& path : *this) {
        text += path.route.spare ? "" : (text.empty() ? "" : ", ") + name_of(path);
    }
    return text;
}

}  // namespace vrdma::verbs
