// The module's receives and probes.
#include "ompi/mca/pml/vrdma/request.hpp"

namespace vrdma::pml {
namespace {

using matching::Message;
using Kind = Request::Kind;

[[gnu::noinline]] int post_any(void* base, std::size_t count, ompi_datatype_t* type, int rank,
                               int tag, ompi_communicator_t* comm,
                               ompi_request_t** handle) noexcept {
    const Buffer buffer{base, count, type};
    Request& request = Request::make(Kind::receive, buffer, rank, tag, comm);
    request.post();
    *handle = &request;
    return OMPI_SUCCESS;
}

int irecv(void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
          ompi_communicator_t* comm, ompi_request_t** handle) noexcept {
    const Buffer buffer{base, count, type};
    if (!buffer.is_known_plain()) [[unlikely]] {
        return post_any(base, count, type, rank, tag, comm, handle);
    }
    *handle = &Request::post_plain(buffer.bytes(), rank, tag, comm);
    return OMPI_SUCCESS;
}

int irecv_init(void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               ompi_communicator_t* comm, ompi_request_t** handle) noexcept {
    *handle = Request::make(Kind::receive, {base, count, type}, rank, tag, comm).persist();
    return OMPI_SUCCESS;
}

[[gnu::noinline]] int receive_by_request(const Buffer& buffer, int rank, int tag,
                                         ompi_communicator_t* comm, ompi_status_public_t* status) {
    Request& request = Request::make(Kind::receive, buffer, rank, tag, comm);
    request.blocking = true;
    request.post();
    return request.wait(status);
}

int recv(void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
         ompi_communicator_t* comm, ompi_status_public_t* status) noexcept {
    progress_now_and_then();
    const Buffer buffer{base, count, type};
    matching::Status found;
    if (buffer.needs_no_request() &&
        matcher->receive_now(context_of(comm), {rank, tag}, buffer.host_payload(), ring_spins(),
                             found)) {
        set_status(status, found);
        return OMPI_SUCCESS;
    }
    return receive_by_request({base, count, type, buffer.location}, rank, tag, comm, status);
}

/// Returns what `look()` finds, before or after one round of progress.
template <typename Look>
auto look_twice(Look look) {
    auto found = look();
    if (!found) {
        opal_progress();
        found = look();
    } else {
        progress_now_and_then();
    }
    return found;
}

/// The result of a probe that found nothing.
int result_of_miss(int rank, const ompi_communicator_t* comm, bool blocking) {
    return error_of(matcher->outcome_of_miss(context_of(comm), rank, blocking));
}

/// With `blocking`, this is one try of a probe that goes on until it finds a message.
template <bool blocking>
int iprobe(int rank, int tag, ompi_communicator_t* comm, int* matched,
           ompi_status_public_t* status) noexcept {
    const auto found = look_twice([&] { return matcher->probe(context_of(comm), {rank, tag}); });
    *matched = found ? 1 : 0;
    if (!found) {
        return result_of_miss(rank, comm, blocking);
    }
    set_status(status, *found);
    return OMPI_SUCCESS;
}

/// Calls `look(&matched)` until it finds a message or fails.
template <typename Look>
int await_message(int rank, int tag, const ompi_communicator_t* comm, Look look) {
    int matched = 0;
    int result = look(&matched);
    std::optional<matching::Matcher::Probing> probing;
    for (int misses = 1; matched == 0 && result == OMPI_SUCCESS; result = look(&matched)) {
        if (!probing && ++misses == 100) {  // most end sooner, and need not pay for that
            probing.emplace(*matcher, context_of(comm), matching::Pattern{rank, tag});
        }
    }
    return result;
}

int probe(int rank, int tag, ompi_communicator_t* comm, ompi_status_public_t* status) noexcept {
    return await_message(rank, tag, comm, [&](int* matched) {
        return iprobe<true>(rank, tag, comm, matched, status);
    });
}

template <bool blocking>
int improbe(int rank, int tag, ompi_communicator_t* comm, int* matched, ompi_message_t** handle,
            ompi_status_public_t* status) noexcept {
    auto found = look_twice([&] { return matcher->claim(context_of(comm), {rank, tag}); });
    *matched = found ? 1 : 0;
    if (!found) {
        *handle = &ompi_message_null.message;
        return result_of_miss(rank, comm, blocking);
    }
    set_status(status, found->status());
    ompi::retain(comm);
    ompi_message_t* message = ompi::make_message();
    message->comm = comm;
    message->peer = found->envelope.source;
    message->count = found->size;
    message->req_ptr = found.release();
    *handle = message;
    return OMPI_SUCCESS;
}

int mprobe(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** handle,
           ompi_status_public_t* status) noexcept {
    return await_message(rank, tag, comm, [&](int* matched) {
        return improbe<true>(rank, tag, comm, matched, handle, status);
    });
}

Request& receive_claimed(const Buffer& buffer, ompi_message_t** handle) {
    ompi_message_t* message = std::exchange(*handle, &ompi_message_null.message);
    Message::Owner claimed(static_cast<Message*>(message->req_ptr));
    Request& request =
        Request::make(Kind::receive, buffer, message->peer, claimed->envelope.tag, message->comm);
    ompi::release(message->comm);
    ompi::free_message(message);
    request.post(std::move(claimed));
    return request;
}

int imrecv(void* base, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
           ompi_request_t** handle) noexcept {
    *handle = &receive_claimed({base, count, type}, message);
    return OMPI_SUCCESS;
}

int mrecv(void* base, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
          ompi_status_public_t* status) noexcept {
    return receive_claimed({base, count, type}, message).wait(status);
}

}  // namespace

void prepare_receives(mca_pml_base_module_t& module) {
    module.pml_recv = recv;
    module.pml_irecv = irecv;
    module.pml_irecv_init = irecv_init;
    module.pml_probe = probe;
    module.pml_iprobe = iprobe<false>;
    module.pml_mprobe = mprobe;
    module.pml_improbe = improbe<false>;
    module.pml_mrecv = mrecv;
    module.pml_imrecv = imrecv;
}

}  // namespace vrdma::pml
