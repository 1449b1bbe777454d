// An endpoint's traffic. failover.cpp has the coming and going of its connections.
#include "verbs/data_path/endpoint.hpp"

#include <bit>
#include <sstream>
#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// A peer that stays stalled, as one that is computing does, is probed at one check in so many.
constexpr unsigned checks_between_probes = 5;
constexpr Millis time_between_retests = 2s;
// A connection that fails for a reason other than its rail has been replaced by then.
constexpr Millis time_to_renew = 200ms;

std::string describe(const ibv_wc& completion) {
    std::ostringstream text;
    text << (completion.status == IBV_WC_RETRY_EXC_ERR ? "packets get no answer"
                                                       : ibv_wc_status_str(completion.status))
         << "; vendor code 0x" << std::hex << completion.vendor_err;
    return text.str();
}

}  // namespace

LaneContext::LaneContext(const Services& its_services, Survey survey, const Budget& budget)
    : services(its_services),
      rails(services, std::move(survey.usable), budget),
      send_buffers(services.registry, MessageQueue::buffer_size(services.settings.max_message),
                   Access::local_read),
      stock(services, rails),
      connections(services.counters),
      connector(services, rails, std::move(survey.skipped), budget.max_connections()),
      address(connector.first_address()) {
    send_buffers.prime();
}

Endpoint::Endpoint(LaneContext& lane, RemotePeer& its_peer)
    : peer(its_peer),
      lane_(lane),
      routes_(lane.connector, lane.services.me, lane.address, peer,
              lane.history.suspects(peer.address)),
      rdma_(routes_, peer, lane.stock) {}

cuda_reg::Buffer* Endpoint::reserve_slowly() noexcept {
    if (messages_.connection() == nullptr && demand_ != Demand::send && !has_ended()) {
        demand_ = Demand::send;
        reroute();
    }
    if (!messages_.has_room() || messages_.awaits_acknowledgement()) {
        return nullptr;
    }
    if (spare_ == nullptr) {
        const std::size_t largest = MessageQueue::buffer_size(lane_.services.settings.max_message);
        spare_ = std::make_unique<cuda_reg::Pool>(
            lane_.services.registry, cuda_reg::Pool::Shape{largest, 1, 1, Access::local_read});
    }
    return spare_->take();
}

void Endpoint::on_odd_packet(MessageQueue::Arrival arrival) noexcept {
    if (arrival == MessageQueue::Arrival::duplicate) {
        ++lane_.services.counters.duplicates;
    } else if (arrival == MessageQueue::Arrival::nonsense) {
        give_up("it sent a packet out of sequence");
    }
}

void Endpoint::start(Copy& copy) noexcept {
    if (!watched_) {
        routes_.update();  // a failed route's back-off may have expired
    }
    rdma_.add(copy);
    watch();
}

RailSet Endpoint::rails() const noexcept {
    unsigned rails = 0;
    for (const PortPair pair : routes_.preferred() | routes_.chosen()) {
        rails |= 1U << pair.mine;
    }
    return rails != 0 ? rails : all_rails;
}

void Endpoint::on_completion(Connection& connection, const ibv_wc& completion) noexcept {
    Route& route = routes_.at(connection.key);
    const bool failed = completion.status != IBV_WC_SUCCESS;
    if (failed && route.connection == &connection) [[unlikely]] {
        if (completion.status == IBV_WC_RETRY_EXC_ERR && !connection.is_sealed()) {
            warn_of(route.key.ports, describe(completion));
        }
        on_failure(route, describe(completion));
    }
    const Work kind = work_kind(completion.wr_id);
    if (kind == Work::send) {
        messages_.on_completion(connection, work_number(completion.wr_id));
    } else if (kind == Work::rdma && !rdma_.on_completion(connection, completion.status)) {
        // The peer may be in good health, so it is named but not blamed.
        lane_.services.listener.fail(
            {"atomic-lost", {name_of(route.key.ports), describe(completion)}, peer.id});
    }
}

bool Endpoint::flush() noexcept {
    return (demand_ == Demand::parked || messages_.flush()) && rdma_.idle();
}

void Endpoint::probe() noexcept {
    PairSet in_use;
    for (const Route& route : routes_) {
        const bool is_busy = route.connection != nullptr &&
                             (route.connection == messages_.connection() || route.load > 0);
        in_use |= is_busy || is_connecting(route.state) ? route.key.ports : PairSet{};
    }
    routes_.submit([in_use](Handshake& handshake) { handshake.probe(in_use, true); });
    watch();
}

void Endpoint::reroute() noexcept {
    routes_.update();
    if (!has_ended()) {
        choose_message_route();
    }
    rdma_.reroute();
    watch();
}

/// Messages go to a better route only when none is under way, so that none need be replayed.
void Endpoint::choose_message_route() noexcept {
    Route* best =
        messages_.connection() != nullptr ? &routes_.at(messages_.connection()->key) : nullptr;
    for (Route& route : routes_) {
        if (route.key.slot == RouteKey::messages && route.is_ready() &&
            (best == nullptr || routes_.is_better(route.key.ports, best->key.ports))) {
            best = &route;
        }
    }
    if (best != nullptr && best->connection != messages_.connection() &&
        (messages_.connection() == nullptr || !messages_.awaits_acknowledgement())) {
        lane_.services.counters.replays += messages_.attach(*best->connection);
        best->connection->last_used = now();
        demand_ = Demand::none;
    }
    const bool is_wanted = demand_ == Demand::send || messages_.owes_acknowledgement() ||
                           (messages_.awaits_acknowledgement() && demand_ != Demand::parked);
    if (is_wanted && !routes_.chosen().empty()) {
        const PortPair pair = routes_.best(routes_.chosen());
        if (best == nullptr || routes_.is_better(pair, best->key.ports)) {
            routes_.need({pair, RouteKey::messages});
        }
    }
}

bool Endpoint::tick(bool checking) noexcept {
    if (has_ended()) {
        messages_.discard();
        return watched_ = connections_ > 0;
    }
    const Millis time = now();
    for (Route& route : routes_) {
        if (!route.failure.empty() && time - route.changed >= time_to_renew) {
            warn_of(route.key.ports, std::exchange(route.failure, {}));
        }
        Connection* connection = route.connection;
        if (connection == nullptr) {
            continue;
        }
        if (std::exchange(connection->requests_at_tick, connection->requests) !=
            connection->requests) {
            connection->last_used = time;
        }
        if (connection->post_errno != 0) {
            on_failure(route,
                       "ibv_post_send: " + std::generic_category().message(connection->post_errno));
        }
    }
    reroute();
    if (checking) {
        // By a whole check after the last acknowledgement, no replay is reading it either.
        if (!messages_.awaits_acknowledgement() && progress_at_check_ == progress_count()) {
            spare_.reset();
        }
        check_progress();
    }
    retest();
    const bool has_more = messages_.tick();
    return watched_ = has_more || is_waiting() || spare_ != nullptr;
}

/// A port takes seconds to give up on a silent link. A probe finds that out sooner.
void Endpoint::check_progress() noexcept {
    bool is_stalled = is_waiting() && progress_at_check_ == progress_count();
    progress_at_check_ = progress_count();
    for (Route& route : routes_) {
        Connection* connection = route.connection;
        if (connection == nullptr) {
            continue;
        }
        const bool has_messages = connection == messages_.connection();
        const std::uint32_t progress =
            has_messages ? messages_.acknowledged() : connection->completed;
        const bool moved = std::exchange(route.progress_at_check, progress) != progress;
        const bool is_busy = has_messages ? messages_.awaits_acknowledgement() : route.load > 0;
        is_stalled = is_stalled || (is_busy && !moved);
        if (route.key.slot == RouteKey::atomics && !moved &&
            std::has_single_bit(stalled_checks_ + 1)) {
            rdma_.provoke_nak(*connection);
        }
    }
    stalled_checks_ = is_stalled ? stalled_checks_ + 1 : 0;
    if (stalled_checks_ % checks_between_probes == 1) {
        probe();
    }
}

void Endpoint::retest() noexcept {
    if (routes_.silent.empty() || now() < next_retest_) {
        return;
    }
    next_retest_ = now() + time_between_retests;
    const PairSet suspects = routes_.silent & lane_.history.suspects(peer.address);
    const PairSet pairs =
        suspects.empty() || lane_.history.retest.due() ? routes_.silent : routes_.silent - suspects;
    if (!pairs.empty()) {
        routes_.submit([pairs](Handshake& handshake) { handshake.retest(pairs); });
    }
}

std::string Endpoint::state() const {
    constexpr std::array uses{"messages", "atomics", "RDMA"};
    constexpr std::array states{"idle",  "queued",  "requesting", "accepting",
                                "ready", "closing", "resetting"};
    std::string text =
        messages_.awaits_acknowledgement() ? "messages are unacknowledged" : "all is acknowledged";
    for (const Route& route : routes_) {
        text += "; " + std::string(uses.at(std::min(route.key.slot, {RouteKey::first_rdma}))) +
                " on " + lane_.rails[route.key.ports.mine].port.name + ' ' +
                states.at(static_cast<std::size_t>(route.state)) +
                (routes_.silent.has(route.key.ports) ? ", with no answer" : "");
    }
    return text;
}

bool Endpoint::try_to_close(Connection& connection) noexcept {
    Route& route = routes_.at(connection.key);
    const bool has_messages = &connection == messages_.connection();
    if (!route.is_ready() || route.load > 0 || (has_messages && !messages_.flush_all()) ||
        !connection.seal()) {
        return false;
    }
    if (has_messages) {
        messages_.detach(false);
        demand_ = Demand::parked;
    }
    routes_.order_end(route, RouteEvent::release);
    route.state = after(route.state, RouteEvent::release).value();
    routes_.update();
    return true;
}

}  // namespace vrdma::verbs
