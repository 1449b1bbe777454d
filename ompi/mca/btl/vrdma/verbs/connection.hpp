// The two RC queue pairs to one peer, for one epoch. RDMA has its own, so that it never waits
// behind a send for which the peer has no receive buffer.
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

class Connection {
  public:
    /// A full send window, and acknowledgements beside it.
    static constexpr unsigned message_depth = 256;
    static constexpr unsigned rdma_depth = 64;

    /// Throws std::system_error, as arm() does.
    Connection(Rail& its_rail, std::uint8_t its_remote_rail, PeerId its_peer,
               std::uint32_t its_epoch);

    [[nodiscard]] ConnectionEnd end() const noexcept;
    /// Makes it ready to receive and to send.
    void arm(const PortAddress& address, const ConnectionEnd& other);
    /// Once this returns, nothing more lands through it, and what it holds completes with an error.
    void kill() noexcept;

    Rail& rail;
    const std::uint8_t remote_rail;
    const PeerId peer;
    const std::uint32_t epoch;
    std::uint32_t max_inline = 0;
    std::uint64_t max_transfer = 0;
    const Qp messages;
    const Qp rdma;

  private:
    Qp make_message_qp();
    Qp make_qp(ibv_qp_init_attr& shape, unsigned access);

    std::uint32_t first_packet_;
};

}  // namespace vrdma::verbs
