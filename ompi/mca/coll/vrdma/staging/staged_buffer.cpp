#include "ompi/mca/coll/vrdma/staging/staged_buffer.hpp"

#include <atomic>
#include <climits>

#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/waits.hpp"

namespace vrdma::coll::staging {
namespace {

/// These tags are the last of those for Open MPI's nonblocking collectives, which take a billion
/// calls to get there. All below them are hcoll's.
int next_tag() {
    static std::atomic<std::uint32_t> count;
    return -INT_MAX / 2 + 2 + static_cast<int>(count++ % (1U << 24U));
}

}  // namespace

bool Requests::reap() noexcept {
    std::erase_if(pending_, [this](ompi_request_t* request) {
        if (!REQUEST_COMPLETE(request)) {  // NOLINT: Open MPI's macro
            return false;
        }
        std::atomic_thread_fence(std::memory_order_acquire);
        note(request->req_status.MPI_ERROR);
        if (request->req_persistent) {
            request->req_state = OMPI_REQUEST_INACTIVE;
        } else {
            ompi_request_free(&request);
        }
        return true;
    });
    return pending_.empty();
}

int Requests::wait() noexcept {
    while (!reap()) {
        pml::matcher != nullptr ? pml::await(*pending_.front())
                                : static_cast<void>(opal_progress());
    }
    return error;
}

StagedBuffer::StagedBuffer(ompi_datatype_t* type, std::size_t count, ompi_communicator_t* comm)
    : type_(type), comm_(OMPI_COMM_IS_INTER(comm) ? comm->c_local_comm : comm) {  // NOLINT
    std::ptrdiff_t gap = 0;
    const std::ptrdiff_t span = opal_datatype_span(&type->super, count, &gap);
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    memory_ = std::make_unique_for_overwrite<std::byte[]>(span);
    host_ = from_wire(to_wire(memory_.get()) - gap);
}

void StagedBuffer::send(const void* from, std::size_t count, int tag, Requests& requests) const {
    requests.add([&](ompi_request_t** request) {
        return mca_pml.pml_isend(from, count, type_, comm_->c_my_rank, tag,
                                 MCA_PML_BASE_SEND_STANDARD, comm_, request);
    });
}

void StagedBuffer::receive(void* to, std::size_t count, int tag, Requests& requests) const {
    requests.add([&](ompi_request_t** request) {
        return mca_pml.pml_irecv(to, count, type_, comm_->c_my_rank, tag, comm_, request);
    });
}

void StagedBuffer::fetch(const void* device, std::size_t count, Requests& requests) const {
    const int tag = next_tag();
    receive(host_, count, tag, requests);
    send(device, count, tag, requests);
}

void StagedBuffer::expect(void* device, std::size_t count, Requests& requests) {
    delivery_tag_ = next_tag();
    receive(device, count, delivery_tag_, requests);
}

void StagedBuffer::deliver(std::size_t count, Requests& requests) const {
    send(host_, count, delivery_tag_, requests);
}

}  // namespace vrdma::coll::staging
