#include "ompi/mca/pml/vrdma/request.hpp"

#include "ompi/mca/pml/vrdma/waits.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::pml {

using matching::Outcome;

static_assert(matching::any_source == MPI_ANY_SOURCE && matching::any_tag == MPI_ANY_TAG);

namespace {

/// A predefined communicator is never freed. Among threads a reference is an atomic instruction,
/// which waits until the last message has left the core.
bool needs_reference(const ompi_communicator_t* comm) {
    return !opal_uses_threads || (comm->c_flags & OMPI_COMM_INTRINSIC) == 0;
}

}  // namespace

int error_of(Outcome outcome) noexcept {
    switch (outcome) {
        case Outcome::truncated:
            return MPI_ERR_TRUNCATE;
        case Outcome::failed:
            return MPI_ERR_OTHER;
        case Outcome::revoked:
            return ompi::revoked_error;
        default:
            return MPI_SUCCESS;
    }
}

Request::Request() : ompi_request_t{} {
    OBJ_CONSTRUCT(static_cast<ompi_request_t*>(this), ompi_request_t);  // NOLINT: Open MPI's macro
    req_type = OMPI_REQUEST_PML;
    req_start = start_all;
    req_free = free;
    req_cancel = cancel;
}

Request::~Request() {
    OBJ_DESTRUCT(static_cast<ompi_request_t*>(this));  // NOLINT
}

void Request::free_spares() noexcept {
    while (spares_ != nullptr) {
        delete std::exchange(spares_, spares_->next_spare_);
    }
}

Request* Request::persist() noexcept {
    holders_ = 1;
    req_persistent = true;
    req_complete = REQUEST_COMPLETED;
    req_status = ompi_status_empty;
    ompi::retain(buffer_.type);
    return this;
}

Request* Request::lock_and_take_spare(ompi_communicator_t* comm) noexcept {
    if (needs_reference(comm)) {
        ompi::retain(comm);
    }
    const Lock::Held held(matcher->transport().lock());
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): as anywhere on the data path
    return spares_ != nullptr ? std::exchange(spares_, spares_->next_spare_) : new Request;
}

Request& Request::make(Kind kind, const Buffer& buffer, int rank, int tag,
                       ompi_communicator_t* comm) noexcept {
    Request& request = take_spare(kind, rank, tag, comm);
    request.req_state = OMPI_REQUEST_INACTIVE;
    request.synchronous = false;
    request.buffer_ = buffer;
    return request;
}

void Request::release_slowly() noexcept {
    ompi_datatype_t* type = nullptr;
    ompi_communicator_t* comm = req_mpi_object.comm;
    {
        const Lock::Held held(matcher->transport().lock());
        if (--holders_ > 0) {
            return;
        }
        OMPI_REQUEST_FINI(this);  // NOLINT: Open MPI's macro
        type = std::exchange(req_persistent, false) ? buffer_.type : nullptr;
        next_spare_ = std::exchange(spares_, this);
    }
    if (type != nullptr) {
        ompi::release(type);
    }
    if (needs_reference(comm)) {
        ompi::release(comm);
    }
}

void Request::activate() noexcept {
    req_state = OMPI_REQUEST_ACTIVE;
    req_complete = REQUEST_PENDING;
    req_status.MPI_ERROR = MPI_SUCCESS;
    notify = unlock_and_finish;
    if (buffer_.is_plain()) {
        payload = {buffer_.bytes().data(), buffer_.size()};
        if (kind_ != Kind::receive) {
            MemoryChecker::get().check_read(buffer_.bytes());
        }
    } else {
        payload = lease_.open(buffer_, kind_ != Kind::receive, context->stream);
    }
}

void Request::post() noexcept {
    activate();
    matcher->receive(*this);
}

[[gnu::flatten]] int Request::free(ompi_request_t** request) noexcept {
    static_cast<Request*>(std::exchange(*request, &ompi_request_null.request))->drop_reference();
    return OMPI_SUCCESS;
}

/// A send is never cancelled, which MPI allows.
int Request::cancel(ompi_request_t* request, int /*complete*/) noexcept {
    if (auto& self = static_cast<Request&>(*request); self.kind_ == Kind::receive) {
        matcher->cancel(self);
    }
    return OMPI_SUCCESS;
}

[[gnu::flatten]] void Request::finish_plain_receive(Completion& completion) noexcept {
    auto& self = static_cast<Request&>(completion);
    // With no callback to run and nothing to free, Open MPI does not call us back.
    if (self.outcome != Outcome::done || self.req_complete_cb != nullptr || self.holders_ == 1)
        [[unlikely]] {
        unlock_and_finish(completion);
        return;
    }
    self.req_status = {self.status.source, static_cast<int>(self.status.tag), MPI_SUCCESS, 0,
                       self.status.size};
    if (&self == polled && self.req_complete == REQUEST_PENDING) {
        self.req_complete = REQUEST_COMPLETED;
    } else {
        ompi_request_complete(&self, true);
    }
    --self.holders_;
}

[[gnu::noinline]] void Request::unlock_and_finish(Completion& completion) noexcept {
    const Lock::Dropped dropped(mca::runtime->transport.lock());
    static_cast<Request&>(completion).finish();
}

void Request::finish() noexcept {
    const bool is_receive = kind_ == Kind::receive;
    if (lease_.is_open()) {
        const bool has_data = outcome == Outcome::done || outcome == Outcome::truncated;
        lease_.close(buffer_, is_receive && has_data ? status.size : 0);
    } else if (is_receive) {
        MemoryChecker::get().check_write({payload.base, status.size});
    }
    if (attached_ != nullptr) [[unlikely]] {
        ompi::give_send_buffer(req_mpi_object.comm, std::exchange(attached_, nullptr));
    }
    set_status(&req_status,
               is_receive ? status : matching::Status{context->my_rank, tag, payload.size});
    req_status._cancelled = outcome == Outcome::cancelled ? 1 : 0;
    req_status.MPI_ERROR = error_of(outcome);
    payload = {};
    ompi_request_complete(this, true);  // whose callback may free it, or start it again
    drop_reference();
}

int Request::send() noexcept {
    if (kind_ == Kind::buffered_send) {
        return send_buffered();
    }
    activate();
    matcher->send(*this);
    return OMPI_SUCCESS;
}

void Request::post(matching::Message::Owner message) noexcept {
    activate();
    matcher->receive(*this, std::move(message));
}

/// A second request sends a copy of the data, so this one is complete at once.
int Request::send_buffered() noexcept {
    const std::size_t size = buffer_.size();
    void* copy = size > 0 ? ompi::take_send_buffer(req_mpi_object.comm, size) : nullptr;
    if (copy == nullptr && size > 0) {
        // The background thread may have ended earlier sends, and only progress frees their room.
        {
            const std::scoped_lock guard(matcher->transport().lock());
            matcher->transport().run_completions();
        }
        copy = ompi::take_send_buffer(req_mpi_object.comm, size);
    }
    if (copy == nullptr && size > 0 && !matcher->is_eager(size)) {
        drop_reference();  // for the matching layer
        return OMPI_ERR_BUFFER;
    }
    if (copy == nullptr && size > 0) {  // ob1 sends a short one with no buffer too
        activate();
        matcher->send(*this);
        return OMPI_SUCCESS;
    }
    // With room in the buffer, it need not wait for its receive, and so may need no copy there.
    const bool has_gone =
        size > 0 && buffer_.needs_no_request() &&
        matcher->send_now(*context, rank, tag, buffer_.host_payload(), {.may_end_unmatched = true});
    activate();
    if (has_gone) {
        attached_ = copy;
        outcome = Outcome::done;
        finish();
        return OMPI_SUCCESS;
    }
    pack_now(payload, static_cast<std::byte*>(copy));
    Request& carrier =
        make(Kind::send, {copy, size, &ompi_mpi_packed.dt}, rank, tag, req_mpi_object.comm);
    carrier.attached_ = copy;
    carrier.activate();
    matcher->send(carrier);
    carrier.drop_reference();
    outcome = Outcome::done;
    finish();
    return OMPI_SUCCESS;
}

int Request::restart() noexcept {
    buffer_.location = {};
    const bool is_plain = buffer_.is_known_plain();
    if (kind_ == Kind::send && !synchronous &&
        ((is_plain &&
          matcher->send_short(*context, rank, tag, buffer_.bytes(), Haste::nonblocking)) ||
         send_at_once(buffer_, rank, tag, *context, Haste::nonblocking))) {
        req_state = OMPI_REQUEST_ACTIVE;
        req_status = {context->my_rank, static_cast<int>(tag), MPI_SUCCESS, 0, buffer_.size()};
        if (req_complete_cb != nullptr) [[unlikely]] {
            req_complete = REQUEST_PENDING;
            ompi_request_complete(this, true);
        }
        return OMPI_SUCCESS;
    }
    {
        const std::scoped_lock guard(matcher->transport().lock());
        ++holders_;
    }
    if (kind_ != Kind::receive) {
        return send();
    }
    req_status.MPI_ERROR = MPI_SUCCESS;
    is_plain ? post_plain(buffer_.bytes()) : post();
    return OMPI_SUCCESS;
}

int Request::start_all(std::size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t* request : std::span(requests, count)) {
        if (request == nullptr || request->req_type != OMPI_REQUEST_PML) {
            continue;
        }
        if (const int error = static_cast<Request*>(request)->restart(); error != OMPI_SUCCESS) {
            return error;
        }
    }
    return OMPI_SUCCESS;
}

int Request::wait(ompi_status_public_t* result) noexcept {
    await(*this);
    set_status(result, status);
    const int error = req_status.MPI_ERROR;
    drop_reference();
    return error;
}

}  // namespace vrdma::pml
