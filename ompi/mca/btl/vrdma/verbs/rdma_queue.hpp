// RDMA reads and writes to one peer, cut to the ports' largest message and repeated on a new
// connection if the old one fails under them.
#pragma once

#include "verbs/connection.hpp"

namespace vrdma::verbs {

class RdmaQueue {
  public:
    /// Uses `connection` once all that is in flight on an earlier one has come back. Null holds
    /// everything.
    void attach(Connection* connection) noexcept;
    void add(Copy& copy) noexcept;
    /// Posts as much as there is room for.
    void pump() noexcept;
    void on_completion(Rail& rail, ibv_wc_status status) noexcept;
    /// Fails every copy, now or when its requests come back, and all later ones.
    void abandon() noexcept;

    [[nodiscard]] bool idle() const noexcept { return copies_.empty(); }
    [[nodiscard]] bool uses(const Connection& connection) const noexcept {
        return in_flight_ > 0 && carrier_ == &connection;
    }
    /// Counts the requests that have succeeded.
    [[nodiscard]] std::uint32_t successes() const noexcept { return successes_; }
    /// Not 0 if the device has refused a request: an errno.
    [[nodiscard]] int refusal() const noexcept { return refusal_; }

  private:
    void post(const Copy& copy, std::size_t size) noexcept;
    void finish_front(Result result) noexcept;

    Connection* connection_ = nullptr;
    Connection* carrier_ = nullptr;  // of the requests in flight
    bool carrier_failed_ = false;
    bool denied_ = false;  // the front copy's memory was refused, which no repeat will mend
    bool abandoned_ = false;
    int refusal_ = 0;
    std::uint32_t successes_ = 0;

    // Requests complete in order, so two places in the list of copies are all that is needed.
    Queue<Copy> copies_;
    std::size_t done_ = 0;  // bytes of the front copy
    Copy* posting_ = nullptr;
    std::size_t posted_ = 0;  // bytes of `posting_`
    unsigned in_flight_ = 0;
};

}  // namespace vrdma::verbs
