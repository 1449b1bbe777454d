#include "lanes/verbs/data_path/rdma_queue.hpp"

#include <algorithm>
#include <utility>

#include "cuda_reg/round_up.hpp"
#include "lanes/verbs/ports/work.hpp"

namespace vrdma::verbs {
namespace {

// At 100 Gb/s, half of this takes ten times as long as a second work request does.
constexpr std::size_t stripe_from = std::size_t{64} << 10U;
// Stripes are whole packets. A page may be 64 KiB, which would leave short pieces uncut.
constexpr std::size_t largest_mtu = 4096;
// An atomic operation waits this long for its route. After that the owner is asked to run it, over
// another route.
constexpr Millis atomic_patience(3000);
// Once this many requests are in flight, only one in `most_unsignalled` short writes asks for a
// completion.
constexpr std::uint32_t least_burst = 4;
constexpr std::uint32_t most_unsignalled = 16;

void enqueue(Route& route, Piece& piece) {
    route.load += piece.size;
    route.waiting.push(piece);
}

/// Those of `pairs` on which the copy's memory is registered at both ends, and which are near
/// enough to it.
PairSet open_to(const Copy& copy, PairSet pairs) {
    for (const PortPair pair : pairs) {
        if (((copy.barred_rails >> pair.mine | copy.handle.barred_rails >> pair.theirs) & 1) != 0) {
            pairs = pairs - pair;
        }
    }
    return pairs;
}

ibv_send_wr request_for(const Piece& piece, std::uint32_t key) {
    const Copy& copy = *piece.copy;
    ibv_send_wr request{};
    if (copy.direction != Direction::atomic) {
        request.opcode = copy.direction == Direction::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        request.wr.rdma = {copy.remote + piece.offset, key};
    } else if (copy.atomic.adds != 0) {
        request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
        request.wr.atomic = {copy.remote, copy.atomic.operand, 0, key};
    } else {
        request.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
        request.wr.atomic = {copy.remote, copy.atomic.compare, copy.atomic.operand, key};
    }
    return request;
}

}  // namespace

void RdmaQueue::add(Copy& copy) noexcept {
    ++copies_;
    copy.bytes_outstanding = copy.size;
    copy.worst_result = Result::done;
    if (copy.direction != Direction::atomic) {
        copy.barred_rails = copy.far_rails | ~stock_.services.registry.live_domains(*copy.pin);
    }
    place(stock_.pieces.take() = {&copy, 0, copy.size, nullptr, nullptr, false});
    is_adding_ = true;
    pump();
    is_adding_ = false;
}

void RdmaQueue::end_burst() noexcept {
    is_in_burst_ = false;
    for (Route& route : routes_) {
        if (route.key.is_rdma() && route.is_ready() &&
            route.connection->signalled != route.connection->requests) {
            post_flush(*route.connection);
        }
    }
}

void RdmaQueue::abandon() noexcept {
    abandoned_ = true;
    reroute();
}

void RdmaQueue::reroute() noexcept {
    for (Route& route : routes_) {
        if (abandoned_ || route.fenced_epoch >= route.dead_epoch) {
            place_all(route.awaiting_peer_reset);
        }
        const bool is_open = route.key.is_rdma() ? route.takes_a_share() : route.is_ready();
        while ((abandoned_ || !is_open) && !route.waiting.empty()) {
            Piece& piece = *route.waiting.pop();
            route.load -= piece.size;
            unrouted_.push(piece);
        }
    }
    place_all(unrouted_);
    if (unrouted_.empty()) {
        atomics_waiting_since_.reset();
    }
    pump();
}

void RdmaQueue::place_all(Queue<Piece>& pieces) noexcept {
    for (Queue<Piece> taken = std::exchange(pieces, {}); !taken.empty();) {
        place(*taken.pop());
    }
}

void RdmaQueue::place(Piece& piece) noexcept {
    const Copy& copy = *piece.copy;
    if (abandoned_ || copy.worst_result != Result::done) {
        complete_piece(piece, abandoned_ ? Result::failed : copy.worst_result);
    } else if (routes_.chosen().empty()) {
        unrouted_.push(piece);
    } else if (copy.direction == Direction::atomic) {
        place_atomic(piece);
    } else if (const PairSet pairs = open_to(copy, routes_.chosen()); pairs.empty()) {
        complete_piece(piece, Result::needs_staging);
    } else if (piece.size < stripe_from && !copy.chunk) {
        place_whole(piece, pairs);
    } else {
        stripe(piece, pairs);
    }
}

void RdmaQueue::place_atomic(Piece& piece) noexcept {
    PairSet pairs;
    for (const PortPair pair : routes_.healthy()) {
        if (pair.theirs + 1 == piece.copy->handle.atomic_rail &&
            stock_.rails[pair.mine].caps.has_atomics) {
            pairs |= pair;
        }
    }
    for (Route& route : routes_) {
        if (route.key.slot == RouteKey::atomics && route.is_ready() && pairs.has(route.key.ports)) {
            enqueue(route, piece);
            return;
        }
    }
    if (!pairs.empty()) {
        const PairSet chosen = pairs & routes_.chosen();
        routes_.need({routes_.best(chosen.empty() ? pairs : chosen), RouteKey::atomics});
    }
    // The window's owner cannot ask anyone else, so it waits for its own port as long as it would
    // for a peer.
    const bool is_owner = peer_.id == stock_.services.me;
    const Millis patience = is_owner        ? stock_.services.settings.peer_timeout
                            : pairs.empty() ? Millis(0)
                                            : atomic_patience;
    if (now() - atomics_waiting_since_.emplace(atomics_waiting_since_.value_or(now())) < patience) {
        unrouted_.push(piece);
    } else {
        complete_piece(piece, Result::needs_staging);
    }
}

void RdmaQueue::place_whole(Piece& piece, PairSet pairs) noexcept {
    const auto is_sooner = [&](const Route& one, const Route& other) {
        const std::size_t mine = (one.load + piece.size) * other.weight;
        const std::size_t theirs = (other.load + piece.size) * one.weight;
        return mine != theirs ? mine < theirs : routes_.is_better(one.key.ports, other.key.ports);
    };
    Route* soonest = nullptr;
    for (Route& route : routes_) {
        if (route.takes_a_share() && route.is_ready() && pairs.has(route.key.ports) &&
            (soonest == nullptr || is_sooner(route, *soonest))) {
            soonest = &route;
        }
    }
    if (soonest == nullptr) {
        routes_.need({routes_.best(pairs), RouteKey::first_rdma});
        unrouted_.push(piece);
        return;
    }
    enqueue(*soonest, piece);
    if (soonest->load > 2 * stripe_from) {
        need_all(pairs);  // a stream of these can fill more than one route
    }
}

void RdmaQueue::need_all(PairSet pairs) noexcept {
    for (const PortPair pair : pairs) {
        for (unsigned member = 0; member < routes_.members(pair); ++member) {
            routes_.need({pair, static_cast<std::uint8_t>(RouteKey::first_rdma + member)});
        }
    }
}

void RdmaQueue::stripe(Piece& piece, PairSet pairs) noexcept {
    need_all(pairs);
    const auto weight_of = [pairs](const Route& route) {
        return pairs.has(route.key.ports) ? route.weight : 0;
    };
    std::size_t weights = 0;
    for (const Route& route : routes_) {
        weights += weight_of(route);
    }
    if (weights == 0) {
        unrouted_.push(piece);
        return;
    }
    for (Route& route : routes_) {
        const unsigned weight = weight_of(route);
        const std::size_t share =
            weight >= weights ? piece.size
                              : cuda_reg::round_up(piece.size * weight / weights, largest_mtu);
        if (share >= piece.size) {
            enqueue(route, piece);
            return;
        }
        if (share > 0) {
            enqueue(route, cut_off(piece, share));
        }
        weights -= weight;
    }
}

/// Returns the first `size` bytes, and leaves the rest in `piece`.
Piece& RdmaQueue::cut_off(Piece& piece, std::size_t size) noexcept {
    Piece& head = stock_.pieces.take() = {piece.copy, piece.offset, size, nullptr, nullptr, false};
    piece.offset += size;
    piece.size -= size;
    return head;
}

void RdmaQueue::pump() noexcept {
    for (Route& route : routes_) {
        if (route.is_ready()) {
            while (!route.waiting.empty() && post_next(route)) {
            }
            if (Connection& connection = *route.connection;
                (connection.needs_flush && !connection.flushing) ||
                (!connection.in_flight.empty() && !connection.awaits_signal())) {
                post_flush(connection);
            }
        }
    }
}

bool RdmaQueue::post(Connection& connection, ibv_send_wr& request, ibv_sge local) noexcept {
    Rail& rail = connection.rail;
    if (connection.post_errno != 0 || connection.outstanding() == rail.caps.rdma_depth ||
        rail.rdma_in_flight == rail.caps.max_rdma ||
        (connection.outstanding() == 0 && connection.unflushed.empty() && !connection.occupy())) {
        return false;
    }
    request.wr_id = work_id(Work::rdma, connection.requests + 1);
    request.sg_list = &local;
    request.num_sge = 1;
    if (!connection.post(request)) {
        return false;
    }
    ++connection.requests;
    if ((request.send_flags & IBV_SEND_SIGNALED) != 0) {
        connection.signalled = connection.requests;
    }
    ++rail.rdma_in_flight;
    return true;
}

bool RdmaQueue::post_next(Route& route) noexcept {
    Connection& connection = *route.connection;
    Rail& rail = connection.rail;
    Piece& piece = *route.waiting.front();
    const Copy& copy = *piece.copy;
    const bool atomic = copy.direction == Direction::atomic;
    const bool writes = copy.direction == Direction::write;
    // Post a due flush read first, or new writes would take every free slot of the send queue.
    if ((connection.needs_flush && !connection.flushing && !connection.unflushed.empty() &&
         !post_flush(connection)) ||
        (atomic && piece.word == nullptr && (piece.word = stock_.words.take()) == nullptr)) {
        return false;
    }
    const std::uint32_t size =
        atomic ? piece.size : std::min<std::size_t>(piece.size, connection.remote.max_transfer);
    ibv_send_wr request = request_for(piece, copy.handle.keys[route.key.ports.theirs]);
    request.send_flags =
        writes && size <= rail.caps.inline_put_size() && !copy.on_device ? IBV_SEND_INLINE : 0;
    const bool is_quiet = writes && size <= largest_mtu && (is_adding_ || piece.next != nullptr) &&
                          connection.awaits_signal() && connection.outstanding() >= least_burst &&
                          connection.requests - connection.signalled < most_unsignalled - 1;
    request.send_flags |= is_quiet ? 0 : IBV_SEND_SIGNALED;
    is_in_burst_ = is_in_burst_ || is_quiet;
    if (!post(connection, request,
              {to_wire(atomic ? piece.word->data : copy.local + piece.offset), size,
               (atomic ? piece.word->pin : copy.pin)->local_key(rail.index)})) {
        return false;
    }
    Piece& posted = size < piece.size ? cut_off(piece, size) : *route.waiting.pop();
    // A write completes once the far port has it. What comes through another port of that host
    // could still overtake it on the way to memory.
    posted.needs_flush = writes && peer_.address.port_count > 1;
    connection.needs_flush = connection.needs_flush || posted.needs_flush;
    connection.in_flight.push(posted);
    rail.counters.rdma.add(size);
    return true;
}

/// A port's read of its host's memory does not overtake its earlier writes.
bool RdmaQueue::post_flush(Connection& connection) noexcept {
    const cuda_reg::Region& page = *connection.rail.flush_page;
    ibv_send_wr request{};
    request.opcode = IBV_WR_RDMA_READ;
    request.send_flags = IBV_SEND_SIGNALED;
    request.wr.rdma = {connection.remote.flush_address, connection.remote.flush_key};
    if (!post(connection, request,
              {to_wire(page.data() + page.size() - 1), 1,
               page.pin().local_key(connection.rail.index)})) {
        return false;
    }
    connection.in_flight.push(stock_.pieces.take() = {});
    connection.needs_flush = false;
    connection.flushing = true;
    return true;
}

void RdmaQueue::provoke_nak(Connection& connection) noexcept {
    if (connection.outstanding() > 0) {
        post_flush(connection);
    }
}

bool RdmaQueue::finish_oldest(Route& route, Connection& connection, ibv_wc_status status) noexcept {
    Piece& piece = *connection.in_flight.pop();
    ++connection.completed;
    --connection.rail.rdma_in_flight;
    successes_ += status == IBV_WC_SUCCESS ? 1 : 0;
    if (piece.copy == nullptr) {
        stock_.pieces.give(piece);
        connection.flushing = false;
        finish_unflushed(connection, status == IBV_WC_SUCCESS ? status : IBV_WC_WR_FLUSH_ERR);
    } else if (piece.needs_flush && status == IBV_WC_SUCCESS) {
        connection.unflushed.push(piece);
    } else {
        return finish(route, connection, piece, status);
    }
    return true;
}

bool RdmaQueue::on_completion(Connection& connection, std::uint32_t number,
                              ibv_wc_status status) noexcept {
    assert(number - connection.completed - 1 < connection.outstanding());
    Route& route = routes_.at(connection.key);
    while (connection.completed + 1 != number) {
        finish_oldest(route, connection, IBV_WC_SUCCESS);
    }
    const bool known = finish_oldest(route, connection, status);
    if (connection.outstanding() == 0 && route.connection != &connection) {
        finish_unflushed(connection, IBV_WC_WR_FLUSH_ERR);
    }
    if (connection.outstanding() == 0 && connection.unflushed.empty()) {
        connection.vacate();
    }
    pump();
    return known;
}

void RdmaQueue::finish_unflushed(Connection& connection, ibv_wc_status status) noexcept {
    while (Piece* piece = connection.unflushed.pop()) {
        finish(routes_.at(connection.key), connection, *piece, status);
    }
}

bool RdmaQueue::finish(Route& route, Connection& connection, Piece& piece,
                       ibv_wc_status status) noexcept {
    const Direction direction = piece.copy->direction;
    route.load -= piece.size;
    if (status == IBV_WC_SUCCESS) [[likely]] {
        if (piece.word != nullptr) {
            std::memcpy(piece.copy->local, piece.word->data, piece.size);
        }
        complete_piece(piece, Result::done);
    } else if (status == IBV_WC_REM_ACCESS_ERR ||
               (status == IBV_WC_LOC_PROT_ERR && piece.word == nullptr)) {
        complete_piece(piece, Result::needs_staging);  // no repeat will mend that
    } else if (direction == Direction::atomic) {
        complete_piece(piece, Result::failed);
        return abandoned_;
    } else if (direction == Direction::write && !abandoned_ &&
               route.fenced_epoch < connection.epoch) {
        route.awaiting_peer_reset.push(piece);
    } else {
        place(piece);
    }
    return true;
}

void RdmaQueue::complete_piece(Piece& piece, Result result) noexcept {
    Copy& copy = *piece.copy;
    copy.worst_result = std::max(copy.worst_result, result);
    copy.bytes_outstanding -= piece.size;
    if (piece.word != nullptr) {
        cuda_reg::Pool::give(piece.word);
    }
    stock_.pieces.give(piece);
    if (copy.bytes_outstanding == 0) {
        --copies_;
        copy.finish(copy.worst_result);
    }
}

}  // namespace vrdma::verbs
