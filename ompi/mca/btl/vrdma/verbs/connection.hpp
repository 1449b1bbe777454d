// The two RC queue pairs to one peer on one route, for one epoch. RDMA has its own, so that it
// never waits behind a send for which the peer has no receive buffer.
#pragma once

#include "verbs/rail.hpp"

namespace vrdma::verbs {

/// What one end of a connection must know of the other.
struct ConnectionEnd {
    std::uint32_t message_qp;
    std::uint32_t rdma_qp;
    std::uint32_t first_packet;
    std::uint32_t max_reads;     // that it can serve at once
    std::uint64_t max_transfer;  // its port's largest message
};

/// Part of a Copy, which one work request carries.
struct Piece {
    Copy* copy;
    std::size_t offset;
    std::size_t size;
    cuda_reg::Buffer* word;  // where the result of an atomic operation lands
    Piece* next;
};

/// The control thread makes, arms and kills it. All else is the data path's.
class Connection {
  public:
    /// Throws std::system_error, as arm() does.
    Connection(Rail& its_rail, std::uint8_t its_route, std::uint32_t its_epoch);

    [[nodiscard]] ConnectionEnd end() const noexcept;
    /// Makes it ready to receive and to send.
    void arm(const PortAddress& address, const ConnectionEnd& other);
    /// Once this returns, nothing more lands through it, and what it holds completes with an error.
    void kill() noexcept;
    /// False if the device refuses, which ends the connection's use: nothing may overtake it.
    bool post(const Qp& qp, ibv_send_wr& request) noexcept {
        ibv_send_wr* refused = nullptr;
        refusal = ibv_post_send(qp.get(), &request, &refused);
        return refusal == 0;
    }

    Rail& rail;
    const std::uint8_t route;  // an index into routes_between()
    const std::uint32_t epoch;
    const unsigned message_depth;
    const unsigned rdma_depth;
    std::uint32_t max_inline = 0;
    std::uint64_t max_transfer = 0;
    const Qp messages;
    const Qp rdma;

    int refusal = 0;  // an errno
    // Work requests on `messages`: completed <= signalled <= requests.
    std::uint32_t completed = 0;
    std::uint32_t signalled = 0;
    std::uint32_t requests = 0;
    // And those on `rdma`, which complete in order.
    Queue<Piece> in_flight;
    unsigned in_flight_count = 0;

  private:
    Qp make_message_qp();
    Qp make_qp(ibv_qp_init_attr& shape, unsigned access);

    std::uint32_t first_packet_;
};

}  // namespace vrdma::verbs
