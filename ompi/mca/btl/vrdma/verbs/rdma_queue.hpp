// RDMA to one peer. Reads and writes are striped over the paths by their speed, cut to the ports'
// largest message, and repeated on another path if one fails under them. An atomic operation takes
// the one path that its handle names, and is never repeated.
#pragma once

#include "verbs/paths.hpp"

namespace vrdma::verbs {

/// What the queues of all peers draw on.
struct RdmaStock {
    /// Throws std::system_error.
    explicit RdmaStock(cuda_reg::Registry& registry)
        : words(registry, {sizeof(std::uint64_t), 64, 1, Access::local_write}) {
        words.grow();
    }

    Recycler<Piece> pieces;
    cuda_reg::Pool words;
};

class RdmaQueue {
  public:
    RdmaQueue(Paths& paths, RdmaStock& stock) : paths_(paths), stock_(stock) {}

    void add(Copy& copy) noexcept;
    /// Finds a place for what waits on paths that have gone down, or has none, and posts as much as
    /// there is room for.
    void reroute() noexcept;
    /// The oldest request on `connection` has ended. If it failed, the connection has been retired.
    /// Returns false for an atomic operation that may or may not have been carried out.
    bool on_completion(Connection& connection, ibv_wc_status status) noexcept;
    /// Fails every copy, now or when its requests come back, and all later ones.
    void abandon() noexcept;

    [[nodiscard]] bool idle() const noexcept { return copies_ == 0; }
    /// Counts the requests that have succeeded.
    [[nodiscard]] std::uint32_t successes() const noexcept { return successes_; }

  private:
    void place(Piece& piece) noexcept;
    void place_all(Queue<Piece>& pieces) noexcept;
    void place_atomic(Piece& piece) noexcept;
    void stripe(Piece& piece) noexcept;
    Piece& cut_off(Piece& piece, std::size_t size) noexcept;
    void pump() noexcept;
    bool post(Path& path) noexcept;
    void settle(Piece& piece, Result result) noexcept;

    Paths& paths_;
    RdmaStock& stock_;
    Queue<Piece> homeless_;
    std::size_t copies_ = 0;
    std::uint32_t successes_ = 0;
    bool abandoned_ = false;
};

}  // namespace vrdma::verbs
