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

/// A request that lives on the stack, for a call that returns once it is over.
[[gnu::always_inline]] inline void describe(matching::Request& request, int rank, int tag,
                                            const ompi_communicator_t* comm) {
    request.context = &context_of(comm);
    request.rank = rank;
    request.tag = tag;
    request.blocking = true;
}

[[gnu::always_inline]] inline int result_of(const matching::Request& receive,
                                            ompi_status_public_t* status) {
    set_status(status, receive.status);
    return receive.outcome == matching::Outcome::done ? OMPI_SUCCESS : error_of(receive.outcome);
}

/// The short path: from the peer's port to the program's buffer, with no request.
[[gnu::always_inline]] inline bool receive_short(std::span<std::byte> room, int rank, int tag,
                                                 const ompi_communicator_t* comm,
                                                 ompi_status_public_t* status) {
    const auto take = [&](matching::MatchTag found, Bytes data) __attribute__((always_inline)) {
        if (data.size() > room.size()) {
            return false;
        }
        copy_bytes(room.data(), data);
        set_status(status, {rank, found, data.size()});
        return true;
    };
    const std::scoped_lock guard(matcher->transport().lock());
    matcher->transport().end_bursts();
    return matcher->receive_now(context_of(comm), {rank, tag}, room, true, true, take);
}

int recv(void* base, std::size_t count, ompi_datatype_t* type, int rank, int tag,
         ompi_communicator_t* comm, ompi_status_public_t* status) noexcept {
    progress_now_and_then();
    const Buffer buffer{base, count, type};
    if (buffer.is_known_plain() && receive_short(buffer.bytes(), rank, tag, comm, status)) {
        return OMPI_SUCCESS;
    }
    if (!buffer.needs_no_request()) [[unlikely]] {
        return receive_by_request({base, count, type, buffer.location}, rank, tag, comm, status);
    }
    matching::Request request;
    describe(request, rank, tag, comm);
    request.payload = buffer.host_payload();
    matcher->receive_and_wait(request);
    return result_of(request, status);
}

/// With a null `matched` it blocks. With a `handle` it claims the message.
[[gnu::noinline]] int find_message(int rank, int tag, ompi_communicator_t* comm, int* matched,
                                   ompi_message_t** handle, ompi_status_public_t* status) noexcept {
    Message::Owner claimed;
    matching::Probe probe{
        context_of(comm), {rank, tag}, matched == nullptr, handle != nullptr ? &claimed : nullptr};
    matcher->probe(probe);
    if (probe.is_over) {
        progress_now_and_then();
    } else if (progress_in_loop()) {
        matcher->probe(probe);
    }
    const bool is_found = probe.is_over && probe.outcome == matching::Outcome::done;
    if (matched != nullptr) {
        *matched = is_found ? 1 : 0;
    }
    if (is_found) {
        set_status(status, probe.status);
    }
    if (claimed) {
        ompi::retain(comm);
        *handle = ompi::make_message();
        (*handle)->comm = comm;
        (*handle)->peer = claimed->envelope.source;
        (*handle)->count = claimed->size;
        (*handle)->req_ptr = claimed.release();
    } else if (handle != nullptr) {
        *handle = &ompi_message_null.message;
    }
    return probe.outcome == matching::Outcome::done ? OMPI_SUCCESS : error_of(probe.outcome);
}

[[gnu::always_inline]] inline int improbe(int rank, int tag, ompi_communicator_t* comm,
                                          int* matched, ompi_message_t** handle,
                                          ompi_status_public_t* status) noexcept {
    if (!is_in_vain(context_of(comm))) {
        return find_message(rank, tag, comm, matched, handle, status);
    }
    *matched = 0;
    if (handle != nullptr) {
        *handle = &ompi_message_null.message;
    }
    return OMPI_SUCCESS;
}

int iprobe(int rank, int tag, ompi_communicator_t* comm, int* matched,
           ompi_status_public_t* status) noexcept {
    return improbe(rank, tag, comm, matched, nullptr, status);
}

int probe(int rank, int tag, ompi_communicator_t* comm, ompi_status_public_t* status) noexcept {
    return find_message(rank, tag, comm, nullptr, nullptr, status);
}

int mprobe(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** handle,
           ompi_status_public_t* status) noexcept {
    return find_message(rank, tag, comm, nullptr, handle, status);
}

/// A message that MPI_Mprobe has claimed, taken over from the program's handle. It keeps its
/// communicator alive, which the program may have freed.
struct Claimed {
    explicit Claimed(ompi_message_t** handle)
        : comm((*handle)->comm), message(static_cast<Message*>((*handle)->req_ptr)) {
        ompi::free_message(std::exchange(*handle, &ompi_message_null.message));
    }
    Claimed(const Claimed&) = delete;
    Claimed& operator=(const Claimed&) = delete;
    ~Claimed() { ompi::release(comm); }

    Request& post(const Buffer& buffer) {
        Request& request = Request::make(Kind::receive, buffer, message->envelope.source,
                                         static_cast<int>(message->envelope.tag), comm);
        request.post(std::move(message));
        return request;
    }

    ompi_communicator_t* comm;
    Message::Owner message;
};

int imrecv(void* base, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
           ompi_request_t** handle) noexcept {
    *handle = &Claimed(message).post({base, count, type});
    return OMPI_SUCCESS;
}

int mrecv(void* base, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
          ompi_status_public_t* status) noexcept {
    Claimed claimed(message);
    const Buffer buffer{base, count, type};
    if (!buffer.needs_no_request()) [[unlikely]] {
        return claimed.post(buffer).wait(status);
    }
    matching::Request request;
    const matching::Envelope& envelope = claimed.message->envelope;
    describe(request, envelope.source, static_cast<int>(envelope.tag), claimed.comm);
    request.payload = buffer.host_payload();
    matcher->receive_and_wait(request, std::move(claimed.message));
    return result_of(request, status);
}

}  // namespace

void prepare_receives(mca_pml_base_module_t& module) {
    module.pml_recv = recv;
    module.pml_irecv = irecv;
    module.pml_irecv_init = irecv_init;
    module.pml_probe = probe;
    module.pml_iprobe = iprobe;
    module.pml_mprobe = mprobe;
    module.pml_improbe = improbe;
    module.pml_mrecv = mrecv;
    module.pml_imrecv = imrecv;
}

}  // namespace vrdma::pml
