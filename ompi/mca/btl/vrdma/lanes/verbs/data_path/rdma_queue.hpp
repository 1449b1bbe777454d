// RDMA to one peer. Reads and writes are striped over the routes by their speed, cut to the ports'
// largest message, and repeated on another route if one fails under them. An atomic operation goes
// to the one port that its handle names, and is never repeated.
//
// No device is atomic against another, or against the CPU. A write's completion does not say that
// it has reached memory, so to a rank with several ports one read follows each burst of writes.
#pragma once

#include "lanes/verbs/data_path/routes.hpp"

namespace vrdma::verbs {

/// What the queues of all peers draw on.
struct RdmaPools {
    /// Throws std::system_error.
    RdmaPools(const Services& its_services, const Rails& its_rails)
        : services(its_services),
          rails(its_rails),
          words(services.registry, {sizeof(std::uint64_t), 64, 1, Access::local_write}) {
        words.grow();
    }

    const Services& services;
    const Rails& rails;
    Recycler<Piece> pieces;
    cuda_reg::Pool words;
};

class RdmaQueue {
  public:
    RdmaQueue(Routes& routes, const RemotePeer& peer, RdmaPools& stock)
        : routes_(routes), peer_(peer), stock_(stock) {}

    void add(Copy& copy) noexcept;
    /// Gives a route to each piece that has none, or whose route has gone down. Then posts as many
    /// as there is room for.
    void reroute() noexcept;
    /// Whether an unsignalled write has been posted, whose completion will be asked for only at
    /// end_burst().
    [[nodiscard]] bool is_in_burst() const noexcept { return is_in_burst_; }
    void end_burst() noexcept;
    /// The request of that number has ended, and those before it have succeeded. If it failed, the
    /// connection has been retired.
    /// Returns false for an atomic operation that may or may not have been carried out.
    bool on_completion(Connection& connection, std::uint32_t number, ibv_wc_status status) noexcept;
    /// Ends the writes that wait for a flush, as if they had completed with that status.
    void finish_unflushed(Connection& connection, ibv_wc_status status) noexcept;
    /// Has the far port notice at once any packet that it has missed, which a long ack timeout
    /// would leave for seconds.
    void provoke_nak(Connection& connection) noexcept;
    /// Fails every copy, now or when its requests come back, and all later ones.
    void abandon() noexcept;

    [[nodiscard]] bool idle() const noexcept { return copies_ == 0; }
    /// Counts the requests that have succeeded.
    [[nodiscard]] std::uint32_t successes() const noexcept { return successes_; }

  private:
    void place(Piece& piece) noexcept;
    void place_all(Queue<Piece>& pieces) noexcept;
    void place_atomic(Piece& piece) noexcept;
    void place_whole(Piece& piece, PairSet pairs) noexcept;
    void need_all(PairSet pairs) noexcept;
    void stripe(Piece& piece, PairSet pairs) noexcept;
    Piece& cut_off(Piece& piece, std::size_t size) noexcept;
    void pump() noexcept;
    bool post_next(Route& route) noexcept;
    bool post_flush(Connection& connection) noexcept;
    static bool post(Connection& connection, ibv_send_wr& request, ibv_sge local) noexcept;
    bool finish_oldest(Route& route, Connection& connection, ibv_wc_status status) noexcept;
    bool finish(Route& route, Connection& connection, Piece& piece, ibv_wc_status status) noexcept;
    void complete_piece(Piece& piece, Result result) noexcept;

    Routes& routes_;
    const RemotePeer& peer_;
    RdmaPools& stock_;
    Queue<Piece> unrouted_;
    std::optional<Millis> atomics_waiting_since_;  // for a connection
    std::size_t copies_ = 0;
    std::uint32_t successes_ = 0;
    bool abandoned_ = false;
    bool is_adding_ = false;  // so more may follow
    bool is_in_burst_ = false;
};

}  // namespace vrdma::verbs
