// A send or a receive, as both Open MPI and the matching layer see it.
#pragma once

#include <cassert>

#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::pml {

/// Sends a standard message with no request, if it is host memory and all of it can go now.
[[gnu::always_inline]] inline bool send_at_once(const Buffer& buffer, int rank, int tag,
                                                matching::Context& context, Haste haste) noexcept {
    return buffer.needs_no_request() &&
           matcher->send_now(context, rank, tag, buffer.host_payload(), {haste});
}

/// The program holds it until it frees it, and the matching layer while it is under way. It goes
/// back to the spares when both have let go, in whichever thread that is. In a program with
/// threads, the transport's lock covers the spares and the count of holders.
class Request final : public ompi_request_t, public matching::Request {
  public:
    enum class Kind : std::uint8_t { receive, send, buffered_send };

    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;

    /// The caller must start the request, or make it persistent.
    static Request& make(Kind kind, const Buffer& buffer, int rank, int tag,
                         ompi_communicator_t* comm) noexcept;
    /// As make() and post(), for a plain buffer.
    [[gnu::always_inline]] static Request& post_plain(std::span<std::byte> room, int rank, int tag,
                                                      ompi_communicator_t* comm) noexcept {
        Request& request = take_spare(Kind::receive, rank, tag, comm);
        request.post_plain(room);
        return request;
    }
    /// Makes it one that start_all() can start again and again.
    Request* persist() noexcept;

    /// Starts a receive.
    void post() noexcept;
    /// Starts a send. Returns one of Open MPI's error codes, after which it is not under way.
    int send() noexcept;
    /// Starts a receive of a message that a probe has claimed.
    void post(matching::Message::Owner message) noexcept;

    [[gnu::always_inline]] void drop_reference() noexcept {
        if (!opal_uses_threads && holders_ > 1) {
            --holders_;
        } else if (opal_uses_threads || req_persistent || req_f_to_c_index != MPI_UNDEFINED ||
                   ompi::references(req_mpi_object.comm) == 1) [[unlikely]] {
            release_slowly();
        } else {
            req_state = OMPI_REQUEST_INVALID;
            --ompi::references(req_mpi_object.comm);
            next_spare_ = std::exchange(spares_, this);
        }
    }
    /// Waits for its end, and frees it. Returns its error code.
    int wait(ompi_status_public_t* result) noexcept;

    static int start_all(std::size_t count, ompi_request_t** requests) noexcept;
    static void free_spares() noexcept;

    /// The request that a thread is ending within its own wait or test, under the transport's lock.
    /// MPI lets no other thread wait for that one, so its end needs no atomic instruction.
    static inline const ompi_request_t* polled = nullptr;

  private:
    Request();
    ~Request();

    [[gnu::always_inline]] static Request& take_spare(Kind kind, int rank, int tag,
                                                      ompi_communicator_t* comm) noexcept {
        Request* request = opal_uses_threads ? nullptr : spares_;
        if (request == nullptr) [[unlikely]] {
            request = lock_and_take_spare(comm);
        } else {
            spares_ = request->next_spare_;
            ++ompi::references(comm);
        }
        request->req_complete_cb = nullptr;
        request->req_status.MPI_ERROR = MPI_SUCCESS;  // Open MPI frees any that shows an error
        request->req_mpi_object.comm = comm;
        request->context = &context_of(comm);
        request->rank = rank;
        request->tag = tag;
        request->blocking = false;
        request->kind_ = kind;
        request->holders_ = 2;
        return *request;
    }
    [[gnu::always_inline]] void post_plain(std::span<std::byte> room) noexcept {
        req_state = OMPI_REQUEST_ACTIVE;
        req_complete = REQUEST_PENDING;
        assert(payload.is_plain());
        payload.base = room.data();
        payload.size = room.size();
        notify = finish_plain_receive;
        matcher->receive(*this);
    }
    static Request* lock_and_take_spare(ompi_communicator_t* comm) noexcept;
    /// Starts a persistent one.
    int restart() noexcept;
    void activate() noexcept;
    int send_buffered() noexcept;
    [[gnu::noinline]] void release_slowly() noexcept;
    static void finish_plain_receive(Completion& completion) noexcept;
    static void unlock_and_finish(Completion& completion) noexcept;
    void finish() noexcept;
    static int free(ompi_request_t** request) noexcept;
    static int cancel(ompi_request_t* request, int complete) noexcept;

    static inline Request* spares_ = nullptr;

    Kind kind_ = Kind::send;
    std::int32_t holders_ = 0;
    Buffer buffer_{};
    void* attached_ = nullptr;  // its share of the buffer of MPI_Buffer_attach()
    Request* next_spare_ = nullptr;
    Lease lease_;
};

/// MPI's error code for that outcome.
int error_of(matching::Outcome outcome) noexcept;

inline void set_status(ompi_status_public_t* status, const matching::Status& found) noexcept {
    if (status != nullptr) {  // MPI_STATUS_IGNORE
        status->MPI_SOURCE = found.source;
        status->MPI_TAG = static_cast<int>(found.tag);
        status->_ucount = found.size;
        status->_cancelled = 0;
    }
}

}  // namespace vrdma::pml
