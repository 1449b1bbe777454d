// Which requests a thread is blocked on. Open MPI does not tell a PML that, so we stand in front of
// its functions for MPI_Wait and MPI_Waitall, which its collectives use too.
#pragma once

#include <span>

#include "matching/request.hpp"
#include "ompi/mca/pml/vrdma/ompi.hpp"

namespace vrdma::pml {

void start_noting_waits();
void stop_noting_waits();

/// While it lives, the calling thread is blocked until all of these requests have ended.
class Waiting {
  public:
    explicit Waiting(std::span<ompi_request_t* const> requests) noexcept;
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { current_ = outer_; }

    /// The first of the calling thread's that has yet to end, if that is one of ours.
    static matching::Request* blocked_on() noexcept;

  private:
    std::span<ompi_request_t* const> requests_;
    Waiting*& current_;  // this thread's innermost
    Waiting* const outer_;
};

}  // namespace vrdma::pml
