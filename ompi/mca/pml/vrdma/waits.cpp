#include "ompi/mca/pml/vrdma/waits.hpp"

#include "ompi/mca/pml/vrdma/request.hpp"

namespace vrdma::pml {
namespace {

thread_local Waiting* innermost = nullptr;
ompi_request_fns_t usual;

int wait_for_one(ompi_request_t** request, ompi_status_public_t* status) noexcept {
    const Waiting waiting({request, 1});
    return usual.req_wait(request, status);
}

int wait_for_all(std::size_t count, ompi_request_t** requests,
                 ompi_status_public_t* statuses) noexcept {
    const Waiting waiting({requests, count});
    return usual.req_wait_all(count, requests, statuses);
}

}  // namespace

void start_noting_waits() {
    usual = ompi_request_functions;
    ompi_request_functions.req_wait = wait_for_one;
    ompi_request_functions.req_wait_all = wait_for_all;
}

void stop_noting_waits() {
    ompi_request_functions.req_wait = usual.req_wait;
    ompi_request_functions.req_wait_all = usual.req_wait_all;
}

Waiting::Waiting(std::span<ompi_request_t* const> requests) noexcept
    : requests_(requests), current_(innermost), outer_(std::exchange(current_, this)) {}

matching::Request* Waiting::blocked_on() noexcept {
    if (innermost == nullptr) {
        return nullptr;
    }
    std::span<ompi_request_t* const>& left = innermost->requests_;
    while (!left.empty() && REQUEST_COMPLETE(left.front())) {  // NOLINT: Open MPI's macro
        left = left.subspan(1);
    }
    return !left.empty() && left.front()->req_type == OMPI_REQUEST_PML
               ? static_cast<Request*>(left.front())
               : nullptr;
}

}  // namespace vrdma::pml
