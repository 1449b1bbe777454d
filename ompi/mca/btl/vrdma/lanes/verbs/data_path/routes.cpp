#include "lanes/verbs/data_path/routes.hpp"

#include <algorithm>
#include <climits>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// First connections come up one after another. For this long, a large transfer keeps a share for
// those that have not yet.
constexpr Millis time_to_connect = 1s;

bool is_resting(const Route& route) {
    return route.strikes >= 2 && now() - route.changed < 1s * (1U << std::min(route.strikes, 6U));
}

}  // namespace

void PairHistory::note(const Address& theirs, PairSet answered, PairSet silent) noexcept {
    for (const PortPair pair : answered | silent) {
        (answered.has(pair) ? worked_ : silent_)[pair.mine] |= bit_of(theirs, pair);
    }
}

PairSet PairHistory::suspects(const Address& theirs) const noexcept {
    PairSet found;
    for (std::uint8_t i = 0; i < max_rails; ++i) {
        for (std::uint8_t j = 0; j < max_rails; ++j) {
            if (j < theirs.port_count && (silent_[i] & ~worked_[i] & bit_of(theirs, {i, j})) != 0) {
                found |= PortPair{i, j};
            }
        }
    }
    return found;
}

Routes::Routes(Connector& connector, PeerId me, const Address& mine, const RemotePeer& peer,
               PairSet silent)
    : silent(silent), connector_(connector), me_(me), mine_(mine), peer_(peer) {
    choose();
}

Route* Routes::find(RouteKey key) noexcept {
    const auto found = std::ranges::find(*this, key, &Route::key);
    return found != end() ? &*found : nullptr;
}

Route& Routes::at(RouteKey key) noexcept {
    Route* found = find(key);
    return found != nullptr ? *found : emplace_back(key);
}

Route& Routes::need(RouteKey key) noexcept {
    Route& route = at(key);
    if (const std::optional<RouteState> next = after(route.state, RouteEvent::need)) {
        route.state = *next;
        route.changed = route.strikes == 0 ? now() : route.changed;
        submit([key](Handshake& handshake) { handshake.need(key); });
        weigh();
    }
    return route;
}

void Routes::order_end(const Route& route, RouteEvent event) noexcept {
    submit([key = route.key, epoch = route.connection->epoch, event](Handshake& handshake) {
        handshake.give_up(key, epoch, event);
    });
}

PairSet Routes::allow() const noexcept {
    PairSet resting;
    for (const Route& route : *this) {
        resting |= is_resting(route) ? route.key.ports : PairSet{};
    }
    for (const PairSet avoided : {silent | resting, silent}) {
        if (!(up_ - avoided).empty()) {
            return up_ - avoided;
        }
    }
    return up_;
}

void Routes::choose() noexcept {
    up_ = {};
    for (const PortPair pair : possible_pairs(mine_, peer_.address)) {
        const bool is_down =
            mine_.ports[pair.mine].down != 0 || peer_.address.ports[pair.theirs].down != 0;
        up_ |= is_down ? PairSet{} : pair;
    }
    allowed_ = allow();
    const bool i_am_first = me_ < peer_.id;
    preferred_ = choose_pairs(mine_, peer_.address, up_, i_am_first);
    chosen_ =
        allowed_ == up_ ? preferred_ : choose_pairs(mine_, peer_.address, allowed_, i_am_first);
    top_speed_ = 0;
    for (const PortPair pair : chosen_) {
        top_speed_ = std::max(top_speed_, speed(pair));
    }
    weigh();
}

void Routes::update() noexcept {
    if (allow() != allowed_) {
        choose();
    } else {
        weigh();
    }
}

void Routes::weigh() noexcept {
    const auto counts = [this](const Route& route) {
        return route.key.is_rdma() && chosen_.has(route.key.ports) &&
               (route.is_ready() || (is_connecting(route.state) && route.strikes == 0 &&
                                     now() - route.changed < time_to_connect));
    };
    std::array<unsigned, max_rails> sharing_mine{};
    std::array<unsigned, max_rails> sharing_theirs{};
    for (Route& route : *this) {
        route.weight = counts(route) ? 1 : 0;
        sharing_mine[route.key.ports.mine] += route.weight;
        sharing_theirs[route.key.ports.theirs] += route.weight;
    }
    const auto share = [](const PortAddress& port, unsigned sharers) {
        constexpr unsigned scale = 48;
        return scale * port.speed * std::min<unsigned>(port.members, sharers) / sharers;
    };
    for (Route& route : *this) {
        if (const auto [i, j] = route.key.ports; route.weight > 0) {
            route.weight = std::max(1U, std::min(share(mine_.ports[i], sharing_mine[i]),
                                                 share(peer_.address.ports[j], sharing_theirs[j])));
        }
    }
}

Routes::Cost Routes::cost(PortPair pair) const noexcept {
    // A management network can be the nearest, so no pair of under half the top speed is chosen.
    return {!allowed_.has(pair), 2 * speed(pair) < top_speed_,
            mine_.ports[pair.mine].distance + peer_.address.ports[pair.theirs].distance,
            UINT_MAX - speed(pair)};
}

PortPair Routes::best(PairSet among) const noexcept {
    assert(!among.empty());
    // Both ends list the equally good pairs in the same order, and so take the same one. Different
    // peers take different ones.
    std::array<PortPair, max_rails * max_rails> equals{};
    std::size_t count = 0;
    for (const PortPair pair : among) {
        count = count > 0 && is_better(pair, equals[0]) ? 0 : count;
        if (count == 0 || !is_better(equals[0], pair)) {
            equals[count++] = pair;
        }
    }
    if (me_ > peer_.id) {
        std::ranges::sort(std::span(equals).first(count), {},
                          [](PortPair pair) { return std::pair(pair.theirs, pair.mine); });
    }
    return equals[(me_ + peer_.id + 1) % std::max<std::size_t>(count, 1)];
}

unsigned Routes::members(PortPair pair) const noexcept {
    return std::clamp<unsigned>(
        std::max(mine_.ports[pair.mine].members, peer_.address.ports[pair.theirs].members), 1,
        RouteKey::slots - RouteKey::first_rdma);
}

}  // namespace vrdma::verbs
