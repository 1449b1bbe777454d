#include "ompi/mca/pml/vrdma/waits.hpp"

#include "ompi/mca/pml/vrdma/request.hpp"

namespace vrdma::pml {
namespace {

using Requests = std::span<ompi_request_t* const>;

// A wait with this many requests left is in a stream, whose rate matters more than its latency.
constexpr std::size_t long_run = 12;

ompi_request_fns_t usual;

/// If so, all that the thread which ended it has written can be read.
bool has_ended(const ompi_request_t& request) {
    // NOLINTNEXTLINE: Open MPI's macro
    return __atomic_load_n(&request.req_complete, __ATOMIC_ACQUIRE) == REQUEST_COMPLETED;
}

/// The requests from the first one that has not ended.
Requests unfinished(Requests requests) {
    while (!requests.empty() && has_ended(*requests.front())) {
        requests = requests.subspan(1);
    }
    return requests;
}

/// The caller holds the lock.
matching::Request* first_of_ours(Requests requests) {
    ompi_request_t* first = requests.empty() ? nullptr : requests.front();
    if (first != nullptr && first->req_type == OMPI_REQUEST_PML) {
        return static_cast<Request*>(first);
    }
    return first != nullptr && part_of_collective != nullptr ? part_of_collective(*first) : nullptr;
}

/// While it lives, the calling thread is blocked until all of these requests have ended.
class Waiting {
  public:
    explicit Waiting(Requests requests) noexcept
        : left(requests), outer_(std::exchange(innermost, this)) {
        tell_thread(true);
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() {
        innermost = outer_;
        tell_thread(outer_ != nullptr);
    }

    static inline thread_local Waiting* innermost = nullptr;
    Requests left;

  private:
    static void tell_thread(bool is_waiting) noexcept {
        matcher->transport().services().alarm.is_rank_waiting.store(is_waiting,
                                                                    std::memory_order_relaxed);
    }

    Waiting* const outer_;
};

/// Has the first request that has not ended watch its sender's ring. Returns false if no message
/// came.
[[gnu::always_inline]] inline bool watch_for(Requests left) {
    Lock& lock = matcher->transport().lock();
    if (!lock.try_lock_by_bias()) {
        return false;
    }
    const std::scoped_lock guard(std::adopt_lock, lock);
    if (left.front()->req_type == OMPI_REQUEST_PML) {
        auto& request = static_cast<Request&>(*left.front());
        const bool is_in_stream = left.size() >= long_run;
        if (request.receive_directly(is_in_stream ? 1 : ring_spins())) {
            return true;
        }
        if (is_in_stream && !opal_progress_yield_when_idle) {
            matching::Matcher::let_sender_gain(request);
        }
    }
    matching::Request* receive = first_of_ours(left);
    return receive != nullptr && matcher->watch_ring(*receive, ring_spins());
}

/// Ends the requests in turn for as long as their messages are the next in their senders' rings.
/// Returns whether all have ended.
[[gnu::always_inline]] inline bool take_directly(Requests requests) {
    matcher->transport().end_bursts();
    for (requests = unfinished(requests); !requests.empty(); requests = unfinished(requests)) {
        if (!watch_for(requests)) {
            return false;
        }
    }
    progress_now_and_then();
    return true;
}

/// Whether a request that has ended needs nothing more than dispose().
bool is_simple(const ompi_request_t* request) {
    return request == &ompi_request_empty ||
           (request->req_type == OMPI_REQUEST_PML && request->req_status.MPI_ERROR == MPI_SUCCESS);
}

[[gnu::always_inline]] inline void dispose(ompi_request_t*& request) {
    if (request->req_persistent) {
        request->req_state = OMPI_REQUEST_INACTIVE;
    } else if (ompi_request_t* ended = std::exchange(request, &ompi_request_null.request);
               ended != &ompi_request_empty) {
        static_cast<Request*>(ended)->drop_reference();
    }
}

[[gnu::noinline]] int wait_as_usual(ompi_request_t** request, ompi_status_public_t* status) {
    const Waiting waiting({request, 1});
    return usual.req_wait(request, status);
}

[[gnu::noinline]] int wait_as_usual(std::span<ompi_request_t*> requests,
                                    ompi_status_public_t* statuses) {
    const Waiting waiting(requests);
    return usual.req_wait_all(requests.size(), requests.data(), statuses);
}

int wait_for_one(ompi_request_t** request, ompi_status_public_t* status) noexcept {
    if (!take_directly({request, 1}) || status != nullptr || !is_simple(*request)) {
        return wait_as_usual(request, status);
    }
    dispose(*request);
    return OMPI_SUCCESS;
}

/// Open MPI's own MPI_Waitall would set up a lock and a condition variable, even with nothing left
/// to wait for.
int wait_for_all(std::size_t count, ompi_request_t** handles,
                 ompi_status_public_t* statuses) noexcept {
    const std::span requests(handles, count);
    if (!take_directly(requests) || statuses != nullptr ||
        !std::ranges::all_of(requests, is_simple)) {
        return wait_as_usual(requests, statuses);
    }
    for (ompi_request_t*& request : requests) {
        dispose(request);
    }
    return OMPI_SUCCESS;
}

/// A program that tests or waits has started all that it had to start. It may also loop on calls
/// that succeed at once, for which Open MPI makes no progress.
template <auto function, typename... Arguments>
int after_bursts(Arguments... arguments) {
    matcher->transport().end_bursts();
    progress_now_and_then();
    return (usual.*function)(arguments...);
}

}  // namespace

void start_noting_waits() {
    usual = ompi_request_functions;
    ompi_request_functions.req_wait = wait_for_one;
    ompi_request_functions.req_wait_all = wait_for_all;
    ompi_request_functions.req_wait_any = after_bursts<&ompi_request_fns_t::req_wait_any>;
    ompi_request_functions.req_wait_some = after_bursts<&ompi_request_fns_t::req_wait_some>;
    ompi_request_functions.req_test = after_bursts<&ompi_request_fns_t::req_test>;
    ompi_request_functions.req_test_all = after_bursts<&ompi_request_fns_t::req_test_all>;
    ompi_request_functions.req_test_any = after_bursts<&ompi_request_fns_t::req_test_any>;
    ompi_request_functions.req_test_some = after_bursts<&ompi_request_fns_t::req_test_some>;
}

void stop_noting_waits() {
    ompi_request_functions = usual;
}

void await(ompi_request_t& request) noexcept {
    ompi_request_t* const one = &request;
    if (!take_directly({&one, 1})) {
        const Waiting waiting({&one, 1});
        ompi_request_wait_completion(one);
        std::ignore = has_ended(request);  // ThreadSanitizer does not know Open MPI's fence
    }
}

matching::Request* blocked_on() noexcept {
    Waiting* waiting = Waiting::innermost;
    return waiting != nullptr ? first_of_ours(waiting->left = unfinished(waiting->left)) : nullptr;
}

}  // namespace vrdma::pml
