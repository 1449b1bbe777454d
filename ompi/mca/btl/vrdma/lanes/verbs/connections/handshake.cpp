// The routes' handshakes. probing.cpp has the rest of the class.
#include "lanes/verbs/connections/handshake.hpp"

#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// After so many tries with no answer, a route's pair of ports is in doubt.
constexpr unsigned tries_in_good_faith = 3;
constexpr unsigned max_young_requests = 32;
// A peer that has missed our last acknowledgement and our goodbye would wait until its timeout. So
// a goodbye is repeated until it is answered, for about a second.
constexpr unsigned most_goodbyes = 10;
constexpr Millis longest_pause_in_goodbye = 120ms;

PortPair mirrored(PortPair pair) {
    return {pair.theirs, pair.mine};
}

}  // namespace

Millis Handshake::first_pause() const noexcept {
    return std::clamp<Millis>(2 * context_.round_trip, 20ms, 500ms);
}

Millis Handshake::longest_pause() const noexcept {
    return unanswered_since_ ? 500ms : 4s;
}

Handshake::Route& Handshake::route_for(RouteKey key) {
    const auto found = std::ranges::find(routes_, key, &Route::key);
    return found != routes_.end() ? *found : routes_.emplace_back(Route{key});
}

bool Handshake::apply(Route& route, RouteEvent event) {
    const std::optional<RouteState> next = after(route.state, event);
    if (!next) {
        return false;
    }
    const RouteState last = std::exchange(route.state, *next);
    if (route.connection && !has_queue_pair(*next)) {
        discard(route.connection);
    }
    assert((route.connection != nullptr) == has_queue_pair(route.state));
    if (last == RouteState::requesting && can_receive(*next) && route.retry.tries > 0 &&
        route.retry.tries <= tries_in_good_faith) {
        context_.round_trip = (3 * context_.round_trip + (now() - route.retry.began)) / 4;
    }
    route.retry = {};
    if (*next == RouteState::ready) {
        route.refusals = 0;
        failing_since_.reset();
        unanswered_since_.reset();
        trouble_.clear();
    } else if (last == RouteState::requesting && *next == RouteState::queued) {
        route.retry.tries = route.refusals++;
        route.retry.note_try(now(), first_pause(), 500ms);
    }
    if (event != RouteEvent::need && event != RouteEvent::admit) {
        report(route);
    }
    return true;
}

void Handshake::discard(std::shared_ptr<Connection>& connection) const {
    if (connection) {
        connection->kill();
        context_.publish(events::Discarded{std::exchange(connection, nullptr)});
    }
}

void Handshake::report(const Route& route) {
    tell(events::RouteChanged{route.key, route.state,
                              can_receive(route.state) ? route.connection : nullptr,
                              route.fenced_epoch});
}

void Handshake::send(Kind kind, PortPair via, const Route* route) {
    ControlPort* port = context_.ports[via.mine];
    if (port == nullptr || port->rail().gone) {
        return;
    }
    ControlMessage message{
        address_.secret, context_.me, wire_version, 0, address_.generation, kind, {}, via, {}, {},
        context_.address};
    if (route != nullptr) {
        const bool reports_dead_epoch = kind == Kind::closed || kind == Kind::refusal;
        message.route = route->key;
        message.epoch = route->epoch - (reports_dead_epoch && route->connection ? 1 : 0);
        message.end = route->connection ? route->connection->end() : ConnectionEnd{};
    }
    try {
        port->send(address_.ports[via.theirs], encode(message));
    } catch (const std::system_error& error) {
        trouble_ = error.what();  // there is no path just now
    }
}

void Handshake::need(RouteKey key) {
    if (!ended_) {
        apply(route_for(key), RouteEvent::need);
    }
}

void Handshake::find_path(PortPair pair) {
    paths_ |= pair;
    Path path;
    try {
        ControlPort* port = context_.ports[pair.mine];
        path = port->rail().gone ? nullptr : port->path_to(address_.ports[pair.theirs]);
    } catch (const std::system_error& error) {
        trouble_ = error.what();
    }
    tell(events::PathFound{pair, std::move(path)});
}

void Handshake::give_up(RouteKey key, std::uint32_t epoch, RouteEvent event) {
    if (ended_) {
        return;
    }
    Route& route = route_for(key);
    if (route.epoch != epoch || !route.connection) {
        return;  // the event for its end is on the way
    }
    if (event == RouteEvent::fault || route.connection->seal()) {
        apply(route, event);
    } else {
        report(route);
    }
}

/// A quarter of the queue pairs are kept for peers' requests. Otherwise every rank could use all of
/// its own for outgoing requests, and none could accept.
bool Handshake::make_connection(Route& route, std::uint32_t epoch, bool incoming) {
    Rail& rail = context_.ports[route.key.ports.mine]->rail();
    std::size_t in_all = 0;
    for (const ControlPort* port : context_.ports) {
        in_all += port != nullptr ? port->rail().queue_pairs.load() : 0;
    }
    const auto within = [incoming](std::size_t count, std::size_t limit) {
        return count < limit - (incoming ? 0 : limit / 4);
    };
    bool out_of_memory = false;
    if (within(in_all, context_.max_connections) &&
        within(rail.queue_pairs, rail.caps.max_connections)) {
        try {
            route.connection = std::make_shared<Connection>(rail, route.key, epoch);
            route.epoch = epoch;
            return true;
        } catch (const std::system_error& error) {
            out_of_memory = is_out_of_memory(error);
            if (in_all == 0 || !out_of_memory) {
                note_failure(error);
            }
            if (!out_of_memory) {
                return false;
            }
        }
    }
    if (!std::exchange(context_.said_crowded, true)) {
        context_.publish(events::Crowded{out_of_memory});
    }
    return false;
}

void Handshake::note_failure(const std::system_error& error) {
    trouble_ = error.what();
    trouble_ += is_out_of_memory(error) ? "; see ulimit -l" : "";
    failing_since_ = failing_since_.value_or(now());
}

/// If that fails, the route is left without a queue pair.
bool Handshake::to_rts(Route& route, const ConnectionEnd& other) {
    try {
        route.connection->to_rts(address_.ports[route.key.ports.theirs], other);
        return true;
    } catch (const std::system_error& error) {
        note_failure(error);
        if (is_out_of_memory(error)) {
            context_.publish(events::Crowded{true});
        }
    }
    if (!apply(route, RouteEvent::got_closed)) {
        discard(route.connection);
    }
    return false;
}

void Handshake::on_message(const ControlMessage& message) {
    const bool is_leave = message.kind == Kind::leave;
    if ((ended_ && !is_leave) || message.address.secret != address_.secret) {
        return;
    }
    take_address(message.address);
    const auto exists = [this](PortPair pair) {
        return pair.mine < context_.address.port_count &&
               pair.theirs < std::min<std::size_t>(address_.port_count, max_rails);
    };
    const PortPair via = mirrored(message.via);
    const RouteKey key{mirrored(message.route.ports), message.route.slot};
    if (!exists(via)) {
        return;
    }
    if (is_leave) {
        send(Kind::leave_reply, via);
        if (!ended_) {
            tell(events::Left{});
            end();
        }
    } else if (message.kind == Kind::leave_reply) {
        goodbye_.reset();
    } else if (message.kind == Kind::probe) {
        send(Kind::probe_reply, via);
    } else if (message.kind == Kind::probe_reply) {
        if (message.known_generation == context_.address.generation) {
            on_probe_reply(via);
        }
    } else if (message.kind < Kind::probe && exists(key.ports) && key.slot < RouteKey::slots &&
               message.epoch > 0) {
        on_route_message(route_for(key), message, via);
    }
}

void Handshake::on_route_message(Route& route, const ControlMessage& message, PortPair via) {
    const Kind kind = message.kind;
    const bool says_dead = kind == Kind::reset || kind == Kind::closed || kind == Kind::refusal;
    route.fenced_epoch = std::max(route.fenced_epoch, message.epoch - (says_dead ? 0 : 1));
    if (kind == Kind::refusal && message.epoch == route.epoch) {
        trouble_ = "it cannot make a queue pair; see its ulimit -l and its kernel's log";
        failing_since_ = failing_since_.value_or(now());
    }
    if (route.fenced_epoch >= route.epoch) {
        apply(route, RouteEvent::got_closed);
    }
    const bool is_new = message.epoch > route.epoch;
    route.epoch = std::max(route.epoch, message.epoch);
    const bool is_live = message.epoch == route.epoch && route.connection;

    if (kind == Kind::request && (is_new || is_live)) {
        on_request(route, message, via, is_new);
    } else if (kind == Kind::accept && is_live) {
        if (route.state != RouteState::requesting || to_rts(route, message.end)) {
            apply(route, RouteEvent::got_accept);
        }
        send(route.connection ? Kind::ready : Kind::refusal, via, &route);
    } else if (kind == Kind::ready && is_live) {
        apply(route, RouteEvent::got_ready);
    } else if (kind == Kind::keep && is_live && route.state == RouteState::closing) {
        route.connection->unseal();
        apply(route, RouteEvent::got_keep);
    } else if (kind == Kind::close && is_live) {
        on_close(route, via);
    } else if (kind == Kind::request || kind == Kind::accept || kind == Kind::close ||
               kind == Kind::reset) {
        send(Kind::closed, via, &route);
    }
}

void Handshake::on_close(Route& route, PortPair via) {
    if (route.connection->seal()) {
        apply(route, RouteEvent::got_closed);
    }
    send(route.connection ? Kind::keep : Kind::closed, via, &route);
}

void Handshake::on_request(Route& route, const ControlMessage& message, PortPair via, bool is_new) {
    if (!is_new && route.state != RouteState::requesting) {
        return;  // the timer repeats our Accept
    }
    if ((!is_new || make_connection(route, message.epoch, true)) && to_rts(route, message.end)) {
        apply(route, RouteEvent::got_request);
    } else {
        send(failing_since_ ? Kind::refusal : Kind::closed, via, &route);
    }
}

void Handshake::on_timer(Route& route, Millis time) {
    if (route.state == RouteState::queued) {
        if (context_.young_requests >= max_young_requests || context_.said_crowded) {
            return;
        }
        if (!make_connection(route, route.epoch + 1, false)) {
            // Routes that wait for room have no timers of their own, or the thread would never
            // sleep.
            if (!context_.said_crowded) {
                route.retry.note_try(time, 8ms, 100ms);
            }
            return;
        }
        apply(route, RouteEvent::admit);
        ++context_.young_requests;
    }
    constexpr std::array repeated{Kind::request, Kind::accept, Kind::ready, Kind::close,
                                  Kind::reset};
    const Kind kind =
        repeated.at(static_cast<int>(route.state) - static_cast<int>(RouteState::requesting));
    // The route's own pair of ports may be the one that has failed, so send on a pair that has
    // answered too.
    if (!is_connecting(route.state) && last_answer_ && *last_answer_ != route.key.ports) {
        send(kind, *last_answer_, &route);
    }
    send(kind, route.key.ports, &route);
    route.retry.note_try(time, first_pause(), longest_pause());
    if (route.retry.tries >= tries_in_good_faith) {
        probe(route.key.ports, false);
    }
}

Millis Handshake::service(Millis time) {
    if (goodbye_) {
        return repeat_goodbye(time);
    }
    const auto is_overdue = [&](std::optional<Millis> since) {
        return since && time - *since >= context_.timeout;
    };
    if (is_overdue(unanswered_since_) || (unanswered_since_ && is_overdue(failing_since_))) {
        tell(events::Lost{trouble_.empty() ? "no answer" : trouble_});
        end();
    }
    const auto waits = [](const Route& route) {
        return route.state != RouteState::idle && route.state != RouteState::ready;
    };
    for (Route& route : routes_) {
        if (waits(route) && route.retry.due <= time) {
            on_timer(route, time);
        }
    }
    if (probe_ && probe_->retry.due <= time) {
        on_probe_timer(time);
    }
    Millis due = probe_ ? probe_->retry.due : Millis::max();
    for (const Route& route : routes_) {
        // A route that is waiting for its turn gets it when the answer to another route wakes the
        // thread.
        const bool held = route.state == RouteState::queued && route.retry.due <= time;
        due = waits(route) ? std::min(due, held ? time + first_pause() : route.retry.due) : due;
    }
    return due;
}

unsigned Handshake::young_requests() const noexcept {
    return std::ranges::count_if(routes_, [](const Route& route) {
        return route.state == RouteState::requesting && route.retry.tries < tries_in_good_faith;
    });
}

void Handshake::end() {
    for (Route& route : std::exchange(routes_, {})) {
        if (route.connection) {
            route.connection->seal();
            discard(route.connection);
        }
    }
    probe_.reset();
    goodbye_.reset();
    unanswered_since_.reset();
    ended_ = true;
}

PairSet Handshake::pairs_used() const {
    PairSet used = paths_ | (last_answer_ ? *last_answer_ : PairSet{});
    for (const Route& route : routes_) {
        if (route.state == RouteState::idle || can_receive(route.state)) {
            used |= route.key.ports;
        }
    }
    return used;
}

void Handshake::say_goodbye() {
    if (!ended_ && !pairs_used().empty()) {
        goodbye_ = Retry{};
    }
}

Millis Handshake::repeat_goodbye(Millis time) {
    if (goodbye_->due > time) {
        return goodbye_->due;
    }
    if (goodbye_->tries == most_goodbyes) {
        goodbye_.reset();
        return Millis::max();
    }
    for (const PortPair pair : pairs_used()) {
        send(Kind::leave, pair);
    }
    goodbye_->note_try(time, first_pause(), longest_pause_in_goodbye);
    return goodbye_->due;
}

}  // namespace vrdma::verbs
