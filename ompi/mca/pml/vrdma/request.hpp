// A send or a receive, as both Open MPI and the matching layer see it.
#pragma once

#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::pml {

/// The program holds it until it frees it, and the matching layer while it is under way. It goes
/// back to the spares when both have let go, in whichever thread that is.
class Request final : public ompi_request_t, public matching::Request {
  public:
    enum class Kind : std::uint8_t { receive, send, buffered_send };

    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;

    static Request& make(Kind kind, const Buffer& buffer, int rank, int tag,
                         ompi_communicator_t* comm) noexcept {
        Request& request = take_spare();
        request.req_state = OMPI_REQUEST_INACTIVE;
        request.req_persistent = false;
        request.req_complete_cb = nullptr;
        request.req_mpi_object.comm = comm;
        request.context = &context_of(comm);
        request.rank = rank;
        request.tag = tag;
        request.synchronous = false;
        request.blocking = false;
        request.kind_ = kind;
        request.holders_ = 1;
        request.buffer_ = buffer;
        ompi::retain(comm);
        return request;
    }
    /// Makes it one that start_all() can start again and again.
    Request* persist() noexcept;

    /// Returns one of Open MPI's error codes. After an error it is not under way.
    int start() noexcept {
        if (kind_ == Kind::buffered_send) [[unlikely]] {
            return start_buffered();
        }
        activate();
        if (kind_ == Kind::receive) {
            matcher->receive(*this);
        } else {
            matcher->send(*this);
        }
        return OMPI_SUCCESS;
    }
    /// Starts a receive of a message that a probe has claimed.
    void start(matching::Message::Owner message) noexcept;
    /// Waits for its end, and frees it. Returns its error code.
    int wait(ompi_status_public_t* status) noexcept;
    void let_go() noexcept;

    static int start_all(std::size_t count, ompi_request_t** requests) noexcept;
    static void free_spares() noexcept;

  private:
    Request();
    ~Request();

    static Request& take_spare() noexcept {
        const std::scoped_lock guard(spares_lock_);
        Request* request = spares_;
        if (request == nullptr) [[unlikely]] {
            return *new Request;
        }
        spares_ = request->next_spare_;
        return *request;
    }
    void activate() noexcept {
        req_state = OMPI_REQUEST_ACTIVE;
        req_complete = REQUEST_PENDING;
        opal_thread_add_fetch_32(&holders_, 1);
        payload = Payload::is_plain(buffer_)
                      ? matching::Payload{buffer_.bytes().data(), buffer_.size()}
                      : converted_.open(buffer_, kind_ != Kind::receive);
    }
    int start_buffered() noexcept;
    static void finish(Completion& completion) noexcept;
    static int free(ompi_request_t** request) noexcept;
    static int cancel(ompi_request_t* request, int complete) noexcept;

    static inline Request* spares_ = nullptr;
    static inline Lock spares_lock_{opal_uses_threads};

    Kind kind_ = Kind::send;
    volatile std::int32_t holders_ = 0;
    Buffer buffer_{};
    void* attached_ = nullptr;  // its share of the buffer of MPI_Buffer_attach()
    Request* next_spare_ = nullptr;
    Payload converted_;
};

inline void set_status(ompi_status_public_t* status, const matching::Status& found) noexcept {
    if (status != nullptr) {  // MPI_STATUS_IGNORE
        status->MPI_SOURCE = found.source;
        status->MPI_TAG = found.tag;
        status->_ucount = found.size;
        status->_cancelled = 0;
    }
}

}  // namespace vrdma::pml
