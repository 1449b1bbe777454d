// One RC queue pair to a peer: that of one route, for one epoch.
#pragma once

#include "core/clock.hpp"
#include "lanes/verbs/connections/route_state.hpp"
#include "lanes/verbs/ports/rail.hpp"

namespace vrdma::verbs {

class Endpoint;

/// What one end of a connection must know of the other.
struct ConnectionEnd {
    std::uint64_t flush_address;
    std::uint32_t flush_key;
    std::uint32_t qp;
    std::uint32_t psn;
    std::uint32_t max_transfer;  // its port's largest message
    std::uint32_t max_reads;     // that it can serve at once
    std::uint32_t window;
};

/// Part of a Copy, which one work request carries. With no Copy, it is a flush.
struct Piece {
    Copy* copy;
    std::size_t offset;
    std::size_t size;
    cuda_reg::Buffer* word;  // where the result of an atomic operation lands
    Piece* next;
    bool needs_flush;
};

/// The control thread makes, connects, seals and kills it. All else is the data path's, which also
/// destroys it.
class Connection {
  public:
    /// Throws std::system_error, as to_rts() does.
    Connection(Rail& its_rail, RouteKey its_key, std::uint32_t its_epoch);
    Connection(const Connection&) = delete;
    Connection& operator=(const Connection&) = delete;
    ~Connection() { --rail.queue_pairs; }

    [[nodiscard]] ConnectionEnd end() const noexcept;
    [[nodiscard]] std::uint32_t number() const noexcept { return qp_->qp_num; }
    /// Makes it ready to receive and to send.
    void to_rts(const PortAddress& address, const ConnectionEnd& other);
    /// Moves the queue pair to the error state. No more data then lands through it, and its pending
    /// requests complete with an error.
    void kill() noexcept;

    /// Bars RDMA from it, so that it can be closed while the data path is elsewhere. False if some
    /// is in flight. Messages need no such care, as they are replayed.
    bool seal() noexcept { return pass(Gate::open, Gate::sealed) || is_sealed(); }
    void unseal() noexcept { pass(Gate::sealed, Gate::open); }
    [[nodiscard]] bool is_sealed() const noexcept { return gate_ == Gate::sealed; }
    /// For the data path, before its first RDMA request and after its last. False if it is sealed.
    bool occupy() noexcept { return pass(Gate::open, Gate::occupied); }
    void vacate() noexcept { pass(Gate::occupied, Gate::open); }

    /// Returns false if the device refuses the request. The connection may not be used after that,
    /// as a later request would overtake this one.
    bool post(ibv_send_wr& request) noexcept {
        ibv_send_wr* refused = nullptr;
        post_errno = ibv_post_send(qp_.get(), &request, &refused);
        return post_errno == 0;
    }
    [[nodiscard]] std::uint32_t outstanding() const noexcept { return requests - completed; }
    /// Whether a completion is sure to come.
    [[nodiscard]] bool awaits_signal() const noexcept {
        return static_cast<std::int32_t>(signalled - completed) > 0;
    }
    /// Null if the rail's are shared.
    [[nodiscard]] ReceiveQueue* own_receives() const noexcept {
        return own_ ? &own_->queue : nullptr;
    }

    /// Whether every receive posted on this queue pair's own queue has been flushed.
    [[nodiscard]] bool has_all_receives_back() const noexcept {
        return own_ && receives_flushed + own_->queue.unposted() == own_->queue.size();
    }

    Rail& rail;
    const RouteKey key;
    const std::uint32_t epoch;
    ConnectionEnd remote{};
    /// The device has said that it will take no more of the shared receive buffers.
    std::atomic<bool> last_wqe_reached = false;

    Endpoint* endpoint = nullptr;
    Millis last_used{};
    int post_errno = 0;  // an errno
    // Work requests, which complete in order: completed <= signalled <= requests.
    std::uint32_t completed = 0;
    std::uint32_t signalled = 0;
    std::uint32_t requests = 0;
    std::uint32_t requests_at_tick = 0;
    // Of its own receive buffers: those that the program is reading, and those that were flushed.
    unsigned receives_in_use = 0;
    unsigned receives_flushed = 0;

    Queue<Piece> in_flight;
    /// Writes that have completed, but that no flush has yet shown to be visible.
    Queue<Piece> unflushed;
    bool needs_flush = false;  // a write was posted since the last flush was
    bool flushing = false;

  private:
    enum class Gate : std::uint8_t { open, occupied, sealed };
    /// A connection's own receive buffers have a registry of their own, because the control thread
    /// may not use the lane's.
    struct OwnReceives {
        OwnReceives(const Rail& rail, ibv_qp* qp);
        cuda_reg::Registry registry;
        ReceiveQueue queue;
    };

    bool pass(Gate from, Gate to) noexcept { return gate_.compare_exchange_strong(from, to); }

    std::atomic<Gate> gate_ = Gate::open;
    std::uint32_t psn_;
    std::unique_ptr<OwnReceives> own_;
    const Qp qp_;  // last, as its events name this object until it is destroyed
};

}  // namespace vrdma::verbs
