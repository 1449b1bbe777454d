#include "ompi/mca/coll/vrdma/staging/request.hpp"

#include <atomic>
#include <list>
#include <mutex>

namespace vrdma::coll::staging {
namespace {

std::mutex mutex;  // for `active`, and never held across a call to Open MPI
std::list<Request*> active;
std::atomic<bool> has_active = false;
std::atomic<bool> is_registered = false;

}  // namespace

Request::Request(const Operands& operands, bool persistent)
    : ompi::CollectiveRequest{}, reduction(operands) {
    OBJ_CONSTRUCT(static_cast<ompi_request_t*>(this), ompi_request_t);  // NOLINT: Open MPI's macro
    OMPI_REQUEST_INIT(this, persistent);                                // NOLINT
    req_type = OMPI_REQUEST_COLL;
    req_mpi_object.comm = operands.comm;
    ompi::retain(operands.comm);
    req_status = ompi_status_empty;
    req_start = [](std::size_t count, ompi_request_t** requests) -> int {
        for (ompi_request_t* request : std::span(requests, count)) {
            static_cast<Request*>(request)->start();
        }
        return OMPI_SUCCESS;
    };
    req_cancel = [](ompi_request_t*, int) -> int { return MPI_ERR_REQUEST; };
    req_free = [](ompi_request_t** request) -> int {
        if (!REQUEST_COMPLETE(*request)) {  // NOLINT
            return MPI_ERR_REQUEST;
        }
        delete static_cast<Request*>(std::exchange(*request, &ompi_request_null.request));
        return OMPI_SUCCESS;
    };
}

Request::~Request() {
    if (exchange != nullptr) {
        ompi_request_free(&exchange);
    }
    ompi::release(req_mpi_object.comm);
    OMPI_REQUEST_FINI(this);                           // NOLINT: Open MPI's macro
    OBJ_DESTRUCT(static_cast<ompi_request_t*>(this));  // NOLINT
}

void Request::activate() {
    req_state = OMPI_REQUEST_ACTIVE;
    req_complete = REQUEST_PENDING;
    exchanging_.error = OMPI_SUCCESS;
    stage_ = Stage::fetching;
    reduction.start();
}

void Request::start() {
    activate();
    enlist(*this);
}

void Request::start_and_fetch() {
    activate();
    reduction.fetching.wait();
}

void Request::follow_exchange() {
    exchanging_.add([this](ompi_request_t** request) {
        return (*request = std::exchange(exchange, nullptr)) != nullptr ? OMPI_SUCCESS : OMPI_ERROR;
    });
    stage_ = Stage::exchanging;
    enlist(*this);
}

bool Request::advance() {
    if (stage_ == Stage::fetching && reduction.fetching.reap()) {
        exchanging_.add([this](ompi_request_t** request) {
            const int result = exchange->req_start(1, &exchange);
            *request = exchange;
            return result;
        });
        stage_ = Stage::exchanging;
    }
    if (stage_ == Stage::exchanging && exchanging_.reap()) {
        reduction.deliver(exchanging_.error);
        stage_ = Stage::delivering;
    }
    return stage_ == Stage::delivering && reduction.delivering.reap();
}

void Request::enlist(Request& request) {
    if (!is_registered.exchange(true)) {
        opal_progress_register(progress);
    }
    const std::scoped_lock guard(mutex);
    active.push_back(&request);
    has_active = true;
}

/// A nested call, or another thread's, finds only the requests that this one has not taken.
int Request::progress() {
    if (!has_active.load(std::memory_order_relaxed)) {
        return 0;
    }
    std::unique_lock guard(mutex);
    std::list<Request*> taken = std::exchange(active, {});
    has_active = false;
    guard.unlock();
    const std::size_t ended = taken.remove_if([](Request* request) {
        if (!request->advance()) {
            return false;
        }
        request->req_status.MPI_ERROR = request->reduction.delivering.error;
        ompi_request_complete(request, true);
        return true;
    });
    guard.lock();
    active.splice(active.begin(), taken);
    has_active = !active.empty();
    return static_cast<int>(ended);
}

void Request::stop_progress() {
    if (is_registered.exchange(false)) {
        opal_progress_unregister(progress);
    }
}

}  // namespace vrdma::coll::staging
