// A nonblocking or persistent reduction on device buffers, as a request of Open MPI's.
#pragma once

#include "ompi/mca/coll/vrdma/staging/reduction.hpp"

namespace vrdma::coll::staging {

/// Collectives must begin in one order on all ranks, and the data is not on the host yet. So the
/// exchange is a persistent request of the component below: it takes its place in that order when
/// it is made, and is started later.
class Request final : public ompi::CollectiveRequest {
  public:
    Request(const Operands& operands, bool persistent);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request();

    void start();
    /// For a component below that cannot start later: waits for the copies to the host.
    void start_and_fetch();
    /// Goes on with an exchange that is under way.
    void follow_exchange();

    static void stop_progress();

    Reduction reduction;
    ompi_request_t* exchange = nullptr;

  private:
    enum class Stage : std::uint8_t { fetching, exchanging, delivering };

    void activate();
    /// Returns whether it has ended.
    bool advance();
    static void enlist(Request& request);
    static int progress();

    Stage stage_ = Stage::fetching;
    Requests exchanging_;
};

}  // namespace vrdma::coll::staging
