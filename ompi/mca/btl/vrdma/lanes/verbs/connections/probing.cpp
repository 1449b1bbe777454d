// How a Handshake learns which pairs of ports work, and follows the two addresses' changes.
#include "lanes/verbs/connections/handshake.hpp"

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// After so many tries on the pairs that were asked about, all others are tried too.
constexpr unsigned tries_alone = 2;
// A pair is silent if another has answered, and it then misses so many probes, this far apart.
constexpr unsigned probes_to_miss = 5;
constexpr Millis pause_once_answered = 120ms;

}  // namespace

void Handshake::probe(PairSet pairs, bool or_lose) {
    if (ended_) {
        return;
    }
    if (!probe_) {
        probe_ = Probe{};
    }
    // A pair that joins late must miss as many as the others.
    if (!(pairs - probe_->targets).empty()) {
        probe_->retry = {};
    }
    probe_->asked |= pairs;
    probe_->targets |= pairs;
    if (or_lose && !unanswered_since_ && probe_->answered.empty()) {
        unanswered_since_ = now();
        probe_->retry.due = std::min(probe_->retry.due, now() + longest_pause());
    }
}

void Handshake::retest(PairSet pairs) {
    retested_ = ended_ ? PairSet{} : pairs;
    for (const PortPair pair : retested_) {
        send(Kind::probe, pair);
    }
}

void Handshake::on_probe_reply(PortPair via) {
    unanswered_since_.reset();
    last_answer_ = via;
    if (retested_.has(via)) {
        retested_ = retested_ - via;
        tell(events::Probed{via, {}});
    }
    if (!probe_) {
        return;
    }
    if (probe_->answered.empty()) {
        probe_->retry = {};
        for (Route& route : routes_) {
            // An outage may just have ended.
            route.retry.due = route.retry.tries > tries_alone &&
                                      route.state != RouteState::queued &&
                                      (route.key.ports == via || !is_connecting(route.state))
                                  ? std::min(route.retry.due, now() + first_pause())
                                  : route.retry.due;
        }
    }
    probe_->answered |= via;
    if ((probe_->asked - probe_->answered).empty()) {
        tell(events::Probed{probe_->answered, {}});
        probe_.reset();
    }
}

void Handshake::on_probe_timer(Millis time) {
    Probe& probe = *probe_;
    const bool answered = !probe.answered.empty();
    if (answered && probe.retry.tries == probes_to_miss) {
        finish_probe();
        return;
    }
    if (probe.retry.tries >= tries_alone || probe.asked.empty()) {
        probe.targets |= possible_pairs(context_.address, address_);
    }
    for (const PortPair pair : probe.targets - probe.answered) {
        send(Kind::probe, pair);
    }
    // Finding a port that is not there takes long, and the answers have yet to be read.
    probe.retry.note_try(std::max(time, now()), answered ? pause_once_answered : first_pause(),
                         answered ? pause_once_answered : longest_pause());
}

void Handshake::finish_probe() {
    const PairSet silent = probe_->targets - probe_->answered;
    tell(events::Probed{probe_->answered, silent});
    probe_.reset();
    drop_routes([](PortPair) { return false; },
                [silent](PortPair pair) { return silent.has(pair); });
}

/// Ends the routes on pairs that are dead or down. A connection for atomic operations is left to
/// its retries while either end has one in flight.
void Handshake::drop_routes(const std::function<bool(PortPair)>& is_dead,
                            const std::function<bool(PortPair)>& is_down) {
    for (Route& route : routes_) {
        const bool spared = route.key.slot == RouteKey::atomics && can_receive(route.state);
        if (is_dead(route.key.ports) || (is_down(route.key.ports) && !spared)) {
            apply(route, RouteEvent::fault);
        } else if (is_down(route.key.ports) && route.state == RouteState::ready &&
                   route.connection->seal()) {
            apply(route, RouteEvent::release);
        }
    }
}

void Handshake::take_address(const Address& address) {
    if (address.generation <= address_.generation) {
        return;
    }
    const Address old = address_;
    address_ = address;
    tell(events::AddressChanged{});
    drop_routes(
        [&](PortPair pair) { return !address.ports[pair.theirs].is_at(old.ports[pair.theirs]); },
        [&](PortPair pair) {
            return address.ports[pair.theirs].down > old.ports[pair.theirs].down;
        });
}

void Handshake::on_own_change(RailSet moved) {
    drop_routes([moved](PortPair pair) { return (moved >> pair.mine & 1U) != 0; },
                [this](PortPair pair) { return context_.address.ports[pair.mine].down != 0; });
    for (Route& route : routes_) {
        route.retry.due = {};
    }
    // Every message carries the address, and a reply shows that it has arrived.
    probe_.reset();
    probe({}, false);
}

void Handshake::excuse(Millis absence) {
    for (std::optional<Millis>* since : {&unanswered_since_, &failing_since_}) {
        if (*since) {
            *since = std::min(**since + absence, now());
        }
    }
}

}  // namespace vrdma::verbs
