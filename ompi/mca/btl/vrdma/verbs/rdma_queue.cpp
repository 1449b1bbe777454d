#include "verbs/rdma_queue.hpp"

#include <algorithm>
#include <utility>

#include "verbs/work.hpp"

namespace vrdma::verbs {
namespace {

// At 100 Gb/s, half of this takes ten times as long as a second work request does.
constexpr std::size_t stripe_from = std::size_t{64} << 10U;
// So long does an atomic operation wait for its path, before the owner is asked over another.
constexpr Millis atomic_patience(3000);

void enqueue(Path& path, Piece& piece) {
    path.load += piece.size;
    path.waiting.push(piece);
}

/// The path's weight, or 0 if it is too far from device memory at either end of the copy.
unsigned weight_for(const Path& path, const Copy& copy) {
    const unsigned far = (unsigned{copy.far_rails} >> path.route.mine) |
                         (unsigned{copy.handle.far_rails} >> path.route.theirs);
    return (far & 1U) != 0 ? 0 : path.weight;
}

ibv_send_wr request_for(const Piece& piece, std::uint32_t key) {
    const Copy& copy = *piece.copy;
    ibv_send_wr request{};
    request.wr_id = work_id(Work::rdma, 0);
    request.send_flags = IBV_SEND_SIGNALED;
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
    copy.unsettled = copy.size;
    copy.verdict = Result::done;
    place(stock_.pieces.take() = {&copy, 0, copy.size, nullptr, nullptr});
    pump();
}

void RdmaQueue::abandon() noexcept {
    abandoned_ = true;
    reroute();
}

void RdmaQueue::reroute() noexcept {
    for (Path& path : paths_) {
        if (abandoned_ || path.peer_epoch > path.dead_epoch) {
            place_all(path.doubtful);
        }
        while ((abandoned_ || path.weight == 0) && !path.waiting.empty()) {
            Piece& piece = *path.waiting.pop();
            path.load -= piece.size;
            homeless_.push(piece);
        }
    }
    place_all(homeless_);
    pump();
}

void RdmaQueue::place_all(Queue<Piece>& pieces) noexcept {
    for (Queue<Piece> taken = std::exchange(pieces, {}); !taken.empty();) {
        place(*taken.pop());
    }
}

void RdmaQueue::place(Piece& piece) noexcept {
    if (abandoned_ || piece.copy->verdict != Result::done) {
        settle(piece, abandoned_ ? Result::failed : piece.copy->verdict);
    } else if (piece.copy->direction == Direction::atomic) {
        place_atomic(piece);
    } else if (Path* path = paths_.soonest(piece.size); path == nullptr) {
        homeless_.push(piece);
    } else if (piece.size < stripe_from && !piece.copy->chunk &&
               weight_for(*path, *piece.copy) > 0) {
        enqueue(*path, piece);
    } else {
        stripe(piece);
    }
}

void RdmaQueue::place_atomic(Piece& piece) noexcept {
    bool worth_waiting = false;
    for (Path& path : paths_) {
        if (path.route.theirs + 1 != piece.copy->handle.atomic_rail ||
            !path.rail.port.has_atomics()) {
            continue;
        }
        if (path.usable && path.weight > 0) {
            enqueue(path, piece);
            return;
        }
        worth_waiting = worth_waiting || paths_.best() == nullptr ||
                        (!path.usable && now() - path.changed < atomic_patience);
    }
    if (worth_waiting) {
        homeless_.push(piece);
    } else {
        settle(piece, Result::stage);
    }
}

void RdmaQueue::stripe(Piece& piece) noexcept {
    std::size_t weights = 0;
    for (const Path& path : paths_) {
        weights += weight_for(path, *piece.copy);
    }
    if (weights == 0) {
        settle(piece, Result::stage);
        return;
    }
    for (Path& path : paths_) {
        const unsigned weight = weight_for(path, *piece.copy);
        const std::size_t share =
            weight >= weights ? piece.size : cuda_reg::whole_pages(piece.size * weight / weights);
        if (share >= piece.size) {
            enqueue(path, piece);
            return;
        }
        if (share > 0) {
            enqueue(path, cut_off(piece, share));
        }
        weights -= weight;
    }
}

/// Returns the first `size` bytes, and leaves the rest in `piece`.
Piece& RdmaQueue::cut_off(Piece& piece, std::size_t size) noexcept {
    Piece& head = stock_.pieces.take() = {piece.copy, piece.offset, size, nullptr, nullptr};
    piece.offset += size;
    piece.size -= size;
    return head;
}

void RdmaQueue::pump() noexcept {
    for (Path& path : paths_) {
        while (!path.waiting.empty() && path.usable && post(path)) {
        }
    }
}

bool RdmaQueue::post(Path& path) noexcept {
    Connection& connection = *path.connection;
    Rail& rail = path.rail;
    if (connection.refusal != 0 || connection.in_flight_count == connection.rdma_depth ||
        rail.rdma_in_flight == rail.max_rdma) {
        return false;
    }
    Piece& piece = *path.waiting.front();
    const Copy& copy = *piece.copy;
    const bool atomic = copy.direction == Direction::atomic;
    if (atomic && piece.word == nullptr && (piece.word = stock_.words.take()) == nullptr) {
        return false;
    }
    const std::size_t size =
        atomic ? piece.size : std::min<std::size_t>(piece.size, connection.max_transfer);
    ibv_sge local{to_wire(atomic ? piece.word->data : copy.local + piece.offset),
                  static_cast<std::uint32_t>(size),
                  (atomic ? piece.word->pin : copy.pin)->local_key(rail.index)};
    ibv_send_wr request = request_for(piece, copy.handle.keys[path.route.theirs]);
    request.sg_list = &local;
    request.num_sge = 1;
    if (!connection.post(connection.rdma, request)) {
        return false;
    }
    connection.in_flight.push(size < piece.size ? cut_off(piece, size) : *path.waiting.pop());
    ++connection.in_flight_count;
    ++rail.rdma_in_flight;
    rail.counters.rdma.add(size);
    return true;
}

bool RdmaQueue::on_completion(Connection& connection, ibv_wc_status status) noexcept {
    Piece& piece = *connection.in_flight.pop();
    Path& path = paths_[connection.route];
    --connection.in_flight_count;
    --path.rail.rdma_in_flight;
    path.load -= piece.size;

    const Direction direction = piece.copy->direction;
    bool known = true;
    if (status == IBV_WC_SUCCESS) [[likely]] {
        ++successes_;
        if (piece.word != nullptr) {
            std::memcpy(piece.copy->local, piece.word->data, piece.size);
        }
        settle(piece, Result::done);
    } else if (status == IBV_WC_REM_ACCESS_ERR ||
               (status == IBV_WC_LOC_PROT_ERR && piece.word == nullptr)) {
        settle(piece, Result::stage);  // no repeat will mend that
    } else if (direction == Direction::atomic) {
        known = abandoned_;
        settle(piece, Result::failed);
    } else if (direction == Direction::write && !abandoned_ &&
               path.peer_epoch <= connection.epoch) {
        path.doubtful.push(piece);
    } else {
        place(piece);
    }
    pump();
    return known;
}

void RdmaQueue::settle(Piece& piece, Result result) noexcept {
    Copy& copy = *piece.copy;
    copy.verdict = std::max(copy.verdict, result);
    copy.unsettled -= piece.size;
    if (piece.word != nullptr) {
        cuda_reg::Pool::give(piece.word);
    }
    stock_.pieces.give(piece);
    if (copy.unsettled == 0) {
        --copies_;
        copy.finish(copy.verdict);
    }
}

}  // namespace vrdma::verbs
