// The module's sends.
#include "ompi/mca/pml/vrdma/request.hpp"

namespace vrdma::pml {
namespace {

Request& make_send(const Buffer& buffer, int rank, int tag, mca_pml_base_send_mode_t mode,
                   ompi_communicator_t* comm) {
    const bool buffered = mode == MCA_PML_BASE_SEND_BUFFERED;
    Request& request = Request::make(buffered ? Request::Kind::buffered_send : Request::Kind::send,
                                     buffer, rank, tag, comm);
    request.synchronous = mode == MCA_PML_BASE_SEND_SYNCHRONOUS;
    return request;
}

[[gnu::noinline]] int send_by_request(const Buffer& buffer, int rank, int tag,
                                      mca_pml_base_send_mode_t mode, ompi_communicator_t* comm,
                                      ompi_request_t** handle) noexcept {
    Request& request = make_send(buffer, rank, tag, mode, comm);
    request.blocking = handle == nullptr;
    if (const int error = request.send(); error != OMPI_SUCCESS) {
        request.drop_reference();
        return error;
    }
    progress_now_and_then();
    if (handle == nullptr) {
        return request.wait(nullptr);
    }
    *handle = &request;
    return OMPI_SUCCESS;
}

/// With a null `handle`, it waits for the end.
[[gnu::noinline]] int send_general(const void* base, std::size_t count, ompi_datatype_t* type,
                                   int rank, int tag, mca_pml_base_send_mode_t mode,
                                   ompi_communicator_t* comm, ompi_request_t** handle) noexcept {
    const Buffer buffer{base, count, type};
    if (mode == MCA_PML_BASE_SEND_SYNCHRONOUS ||
        !send_at_once(buffer, rank, tag, context_of(comm),
                      handle != nullptr ? Haste::nonblocking : Haste::at_once)) {
        return send_by_request({base, count, type, buffer.location}, rank, tag, mode, comm, handle);
    }
    if (handle != nullptr) {
        *handle = &ompi_request_empty;
    }
    progress_now_and_then();
    return OMPI_SUCCESS;
}

/// The short path: from the program's buffer to the peer's port or lane, with no request.
[[gnu::always_inline]] inline bool send_short(const Buffer& buffer, int rank, int tag,
                                              mca_pml_base_send_mode_t mode,
                                              const ompi_communicator_t* comm, Haste haste) {
    return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && rank != comm->c_my_rank &&
           buffer.is_known_plain() &&
           matcher->send_short(context_of(comm), rank, tag, buffer.bytes(), haste);
}

int send(const void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
         mca_pml_base_send_mode_t mode, ompi_communicator_t* comm) noexcept {
    return send_short({base, count, type}, rank, tag, mode, comm, Haste::at_once)
               ? OMPI_SUCCESS
               : send_general(base, count, type, rank, tag, mode, comm, nullptr);
}

int isend(const void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
          mca_pml_base_send_mode_t mode, ompi_communicator_t* comm,
          ompi_request_t** handle) noexcept {
    if (send_short({base, count, type}, rank, tag, mode, comm, Haste::nonblocking)) [[likely]] {
        *handle = &ompi_request_empty;
        return OMPI_SUCCESS;
    }
    return send_general(base, count, type, rank, tag, mode, comm, handle);
}

int isend_init(const void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               mca_pml_base_send_mode_t mode, ompi_communicator_t* comm,
               ompi_request_t** handle) noexcept {
    *handle = make_send({base, count, type}, rank, tag, mode, comm).persist();
    return OMPI_SUCCESS;
}

}  // namespace

void prepare_sends(mca_pml_base_module_t& module) {
    module.pml_send = send;
    module.pml_isend = isend;
    module.pml_isend_init = isend_init;
}

}  // namespace vrdma::pml
