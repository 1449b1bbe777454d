// An endpoint's traffic. failover.cpp has the coming and going of its connections.
#include "lanes/verbs/data_path/endpoint.hpp"

#include <bit>
#include <sstream>
#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// A peer that stays stalled, as one that is computing does, is probed at one check in so many.
constexpr unsigned checks_between_probes = 5;
// A wait that began fewer ticks before a check is no stall. Otherwise a rank in an all-to-all would
// probe all the peers that it had just sent to.
constexpr std::uint8_t ticks_to_stall = 8;
constexpr Millis time_between_retests = 2s;
// A connection that fails for a reason other than its rail has been replaced by then.
constexpr Millis time_to_renew = 200ms;
// If datagrams get nowhere for this long, a connection is tried. A peer that is silent may be only
// busy, and in a large job it would get thousands of requests, so there the wait is longer.
constexpr Millis patience_with_datagrams = 2s;
constexpr Millis patience_with_silence = 30s;
// A rank that finalizes cannot wait for a busy peer. On a connection, the peer's device answers.
constexpr Millis patience_at_the_end = 50ms;
// In a small job, a message of over this size is reason enough to connect.
constexpr std::size_t longest_short_message = 1088;
// Peers that are at work give a send buffer back well within this time.
constexpr Millis patience_with_buffers = 20ms;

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
                   Access::local_read, budget.send_buffers()),
      stock(services, rails),
      connections(services.counters),
      connector(services, rails, std::move(survey.skipped), budget.max_connections()),
      address(connector.first_address()),
      datagrams{services, rails, address},
      admission(services.settings, rails, budget) {
    send_buffers.prime();
}

Endpoint::Endpoint(LaneContext& lane, RemotePeer& its_peer)
    : peer(its_peer),
      lane_(lane),
      routes_(lane.connector, lane.services.me, lane.address, peer,
              lane.history.suspects(peer.address)),
      rdma_(routes_, peer, lane.stock) {}

cuda_reg::Buffer* Endpoint::reserve(std::size_t size) noexcept {
    send_bundle();
    const bool is_datagram = messages_.has_room_for_datagrams() && !has_ended();
    if (!is_datagram && messages_.connection() == nullptr && !has_ended() &&
        std::exchange(demand_, Demand::message) != Demand::message) {
        reroute();
    }
    cuda_reg::Buffer* buffer =
        is_datagram || messages_.has_room() ? take_send_buffer(size) : nullptr;
    if (buffer != nullptr && is_datagram) {
        demand_ = Demand::none;
        ++lane_.services.counters.datagrams;
    }
    return buffer;
}

cuda_reg::Buffer* Endpoint::take_send_buffer(std::size_t size) noexcept {
    if (cuda_reg::Buffer* shared = lane_.send_buffers.take(MessageQueue::buffer_size(size))) {
        if (shared->pool->buffer_size() >= lane_.starved_of) {
            lane_.starved_since.reset();
        }
        return shared;
    }
    if (!lane_.starved_since) {
        lane_.starved_since = now();
        lane_.starved_of = MessageQueue::buffer_size(size);
    }
    if (messages_.awaits_acknowledgement()) {
        return nullptr;
    }
    if (spare_ == nullptr && now() - *lane_.starved_since >= patience_with_buffers) {
        const std::size_t largest = MessageQueue::buffer_size(lane_.services.settings.max_message);
        spare_ = std::make_unique<cuda_reg::Pool>(
            lane_.services.registry, cuda_reg::Pool::Shape{largest, 1, 1, Access::local_read});
    }
    return spare_ != nullptr ? spare_->take() : nullptr;
}

void Endpoint::send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept {
    messages_.send(buffer, tag, size);
    start_ticking();
    if (messages_.connection() == nullptr && !has_ended()) {
        count_datagrams(size);
    }
}

void Endpoint::count_datagrams(std::size_t size) noexcept {
    Admission& admission = lane_.admission;
    const Admission::Verdict verdict = admission.count(usage, size);
    const bool is_small_job =
        (verdict != Admission::Verdict::none || size > longest_short_message) &&
        admission.is_small_job();
    if (is_small_job && size > longest_short_message && !insists_on_connection_ &&
        admission.admit(*this)) {
        insists_on_connection_ = true;
        reroute();
    } else if (verdict == Admission::Verdict::earned) {
        link_.wants_connection = admission.admit(*this);
    } else if (verdict == Admission::Verdict::not_earned && !has_earned_connection() &&
               !is_small_job) {
        leave_place();
    }
}

void Endpoint::leave_place() noexcept {
    lane_.admission.release(*this);
    link_.wants_connection = link_.peer_wants_connection = insists_on_connection_ = false;
}

bool Endpoint::may_use_rdma() noexcept {
    if (usage.has_place && (has_earned_connection() || messages_.connection() != nullptr)) {
        return true;
    }
    return !link_.is_offered() || peer.id == lane_.services.me ||
           (lane_.admission.is_small_job() && lane_.admission.admit(*this));
}

bool Endpoint::open_bundle(std::size_t size, Haste haste) noexcept {
    send_bundle();
    // Without the background thread, nothing would send it while the program computes.
    if (3 * Bundle::room_for(size) > peer.max_message ||
        !(messages_.has_room() || messages_.has_room_for_datagrams()) ||
        (haste != Haste::queued && !lane_.services.settings.background_progress)) {
        return false;
    }
    const std::size_t capacity =
        std::min<std::size_t>(Bundle::most_messages * Bundle::room_for(size), peer.max_message);
    bundle_.buffer = lane_.send_buffers.take(MessageQueue::buffer_size(capacity));
    if (bundle_.buffer == nullptr) {
        return false;
    }
    bundle_.capacity = capacity;
    lane_.services.counters.datagrams += messages_.connection() == nullptr ? 1 : 0;
    join_burst();
    return true;
}

void Endpoint::send_bundle() noexcept {
    if (const Bundle bundle = std::exchange(bundle_, {}); bundle.buffer != nullptr) {
        send(*bundle.buffer, tag::bundle, bundle.size);
    }
}

void Endpoint::join_burst() noexcept {
    if (!std::exchange(is_in_burst_, true)) {
        lane_.in_burst.push_back(this);
        lane_.services.is_in_burst.store(true, std::memory_order_relaxed);
        lane_.services.alarm.set();
        start_ticking();
    }
}

void Endpoint::end_burst() noexcept {
    is_in_burst_ = false;
    send_bundle();
    rdma_.end_burst();
}

bool Endpoint::on_datagram(Rail& rail, const Datagram& datagram) noexcept {
    if (has_ended()) {
        return false;
    }
    const bool had_earned = has_earned_connection();
    const MessageQueue::Arrival arrival = messages_.on_datagram(rail, datagram);
    if (arrival == MessageQueue::Arrival::fresh) {
        count_datagrams(datagram.data.size());
    } else {
        on_odd_packet(arrival);
    }
    if (link_.is_astray() || has_earned_connection() != had_earned) {
        reroute();
    }
    start_ticking();
    return arrival == MessageQueue::Arrival::fresh;
}

std::vector<std::byte> Endpoint::take_held(Rail& rail) noexcept {
    std::vector<std::byte> packet = messages_.take_held(rail);
    if (!packet.empty()) {
        count_datagrams(packet.size());
    }
    return packet;
}

void Endpoint::on_odd_packet(MessageQueue::Arrival arrival) noexcept {
    if (arrival == MessageQueue::Arrival::duplicate) {
        ++lane_.services.counters.duplicates;
    } else if (arrival == MessageQueue::Arrival::nonsense) {
        give_up("it sent a packet out of sequence");
    }
}

void Endpoint::start(Copy& copy) noexcept {
    if (!is_ticking_) {
        routes_.update();  // a failed route's back-off may have expired
    }
    if (copy.size > 4096) {  // the ticks count the shorter ones
        lane_.admission.add(usage, Usage::units_of(copy.size));
    }
    rdma_.add(copy);
    if (rdma_.is_in_burst()) {
        join_burst();
    }
    start_ticking();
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
    } else if (kind == Work::rdma &&
               !rdma_.on_completion(connection, work_number(completion.wr_id), completion.status)) {
        // The peer may be in good health, so it is named but not blamed.
        lane_.services.listener.fail(
            {"atomic-lost", {name_of(route.key.ports), describe(completion)}, peer.id});
    }
}

bool Endpoint::flush() noexcept {
    send_bundle();
    is_flushing_ = demand_ != Demand::parked && !messages_.flush();
    return !is_flushing_ && rdma_.idle();
}

void Endpoint::probe() noexcept {
    PairSet in_use = messages_.connection() == nullptr ? link_.pairs() : PairSet{};
    for (const Route& route : routes_) {
        const bool is_busy = route.connection != nullptr &&
                             (route.connection == messages_.connection() || route.load > 0);
        in_use |= is_busy || is_connecting(route.state) ? route.key.ports : PairSet{};
    }
    routes_.submit([in_use](Handshake& handshake) { handshake.probe(in_use, true); });
    progress_at_probe_ = progress_count();
    start_ticking();
}

void Endpoint::reroute() noexcept {
    routes_.update();
    if (!has_ended()) {
        choose_message_route();
    }
    rdma_.reroute();
    start_ticking();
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
    if (routes_.chosen().empty()) {
        return;
    }
    const bool wants_connection = has_earned_connection() || insists_on_connection_;
    const bool needs_a_way = demand_ == Demand::message || messages_.owes_acknowledgement() ||
                             (messages_.awaits_acknowledgement() && demand_ != Demand::parked);
    if (!wants_connection && !needs_a_way && !link_.owes_receipt()) {
        return;
    }
    const PortPair pair = routes_.best(routes_.chosen());
    // Datagrams are used until a connection is ready, at both ends.
    const bool has_datagrams =
        (best == nullptr || link_.owes_receipt()) && link_.aim(routes_, pair);
    if (best != nullptr ? routes_.is_better(pair, best->key.ports)
                        : wants_connection || !has_datagrams || have_datagrams_failed()) {
        routes_.need({pair, RouteKey::messages});
    }
}

bool Endpoint::have_datagrams_failed() const noexcept {
    const Nanos stall = demand_ == Demand::parked ? Nanos{} : link_.stalled_for();
    return stall > (is_flushing_ ? patience_at_the_end : patience_with_datagrams) &&
           (is_flushing_ || stall > patience_with_silence || link_.is_losing() ||
            lane_.admission.is_small_job());
}

bool Endpoint::tick(bool checking) noexcept {
    if (has_ended()) {
        messages_.discard();
        return is_ticking_ = connections_ > 0;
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
    ticks_waited_ = is_waiting() ? std::min<std::uint8_t>(ticks_waited_ + 1, ticks_to_stall) : 0;
    if (checking) {
        // Free the spare buffer only a whole check after the last acknowledgement, when no replay
        // can be reading it.
        if (!messages_.awaits_acknowledgement() && progress_at_check_ == progress_count()) {
            spare_.reset();
        }
        check_progress();
    }
    retest();
    const std::uint32_t packets = progress_count() + messages_.received();
    if (const std::uint32_t news = packets - std::exchange(packets_at_tick_, packets);
        news > 0 && connections_ > 0) {
        lane_.admission.add(usage, news);
    }
    const bool link_has_more = link_.tick();
    const bool has_more = messages_.tick() || link_has_more;
    return is_ticking_ = has_more || is_waiting() || spare_ != nullptr;
}

/// A port takes seconds to give up on a silent link. A probe finds that out sooner.
void Endpoint::check_progress() noexcept {
    if (progress_at_probe_.value_or(progress_count()) != progress_count()) {
        progress_at_probe_.reset();
        routes_.submit([](Handshake& handshake) { handshake.on_sign_of_life(); });
    }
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
    stalled_checks_ = is_stalled && ticks_waited_ == ticks_to_stall ? stalled_checks_ + 1 : 0;
    ticks_waited_ = ticks_waited_ > 0 ? ticks_to_stall : 0;  // ticks may be few, if calls are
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
    for (const PortPair pair : messages_.connection() == nullptr ? link_.pairs() : PairSet{}) {
        text += "; datagrams on " + lane_.rails[pair.mine].port.name;
    }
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
    if (!route.is_ready() || route.load > 0 || is_in_burst_ ||
        (has_messages && !messages_.flush_all()) || !connection.seal()) {
        return false;
    }
    if (has_messages) {
        messages_.detach(false);
        demand_ = Demand::parked;
    }
    routes_.order_end(route, RouteEvent::release);
    route.state = after(route.state, RouteEvent::release).value();
    routes_.update();
    if (has_messages) {
        leave_place();
    }
    return true;
}

bool Endpoint::give_way() noexcept {
    if (is_waiting()) {
        return false;
    }
    bool are_all_closing = true;
    for (Route& route : routes_) {
        if (route.is_ready()) {
            const bool closes = try_to_close(*route.connection);
            lane_.services.counters.idle_closes += closes ? 1 : 0;
            are_all_closing = are_all_closing && closes;
        }
    }
    if (are_all_closing) {
        leave_place();
    }
    return !usage.has_place;
}

}  // namespace vrdma::verbs
