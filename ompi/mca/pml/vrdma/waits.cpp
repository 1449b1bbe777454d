#include "ompi/mca/pml/vrdma/waits.hpp"

#include <algorithm>

#include "patches/request_functions.hpp"

namespace vrdma::pml {
namespace {

using Requests = std::span<ompi_request_t* const>;

// A wait with this many requests left is in a stream, whose rate matters more than its latency.
constexpr std::size_t long_run = 12;

const ompi_request_fns_t& usual = patches::usual_request_functions;

/// The requests that the calling thread is blocked until all have ended.
thread_local Requests* awaited = nullptr;

bool is_active(const ompi_request_t* request) {
    return request->req_state != OMPI_REQUEST_INACTIVE;
}

/// Drops the requests that have ended from the front, and returns whether none is left.
[[gnu::always_inline]] inline bool have_all_ended(Requests& requests) {
    while (!requests.empty() && has_ended(requests.front())) {
        requests = requests.subspan(1);
    }
    return requests.empty();
}

/// How many of the requests have not ended. Past the first few, it takes all for such.
[[gnu::always_inline]] inline std::size_t count_pending(Requests requests) {
    return requests.size() -
           std::ranges::count_if(requests.first(std::min(requests.size(), 2 * long_run)),
                                 has_ended);
}

/// Open MPI's nonblocking collectives go on only as our messages arrive. Its files and the
/// program's own requests may end with no message at all.
Awaited awaited_by(Requests requests) {
    const bool are_messages = std::ranges::all_of(requests, [](const ompi_request_t* request) {
        return has_ended(request) || request->req_type == OMPI_REQUEST_PML ||
               request->req_type == OMPI_REQUEST_COLL || request->req_type == OMPI_REQUEST_WIN;
    });
    return are_messages ? Awaited::transport : Awaited::others;
}

/// Ends the requests in turn for as long as their messages come, and returns whether all have
/// ended. The caller holds the lock exactly once.
[[gnu::always_inline]] inline bool poll_all(Requests& left, bool waits) {
    while (!have_all_ended(left)) {
        const matching::Request* part = part_of(left.front());
        if (part == nullptr) {
            return false;
        }
        // To look for a message that no request expects would fetch a cache line for nothing.
        const std::size_t more = count_pending(left.subspan(1));
        if (more + 1 >= long_run && waits && part->endpoint != nullptr && !part->is_send &&
            matcher->transport().looks() > 1) {
            part->endpoint->peer.port.let_writer_gain();
        }
        const bool is_of_task = part->task != nullptr;
        if (!matcher->poll(*part, waits, more)) {
            return false;
        }
        if (is_of_task) {
            matcher->advance_tasks();
        }
        Request::polled = left.front();
        const int completed = matcher->transport().run_completions();
        Request::polled = nullptr;
        if (completed == 0 && (!is_of_task || part_of(left.front()) == part)) {
            return have_all_ended(left);  // another thread is ending it, or it waits for more
        }
    }
    return true;
}

/// Open MPI's MPI_Waitall returns as soon as one request has failed, and so does this.
[[gnu::noinline]] void wait_for_rest(Requests left) {
    Requests* const outer = std::exchange(awaited, &left);
    Ticker ticker(Millis(4));
    const auto has_failed = [](const ompi_request_t* request) {
        return has_ended(request) && is_active(request) &&
               request->req_status.MPI_ERROR != MPI_SUCCESS;
    };
    const Requests all = left;
    matcher->transport().whole().wait(
        awaited_by(left),
        [&] {
            return have_all_ended(left) ||
                   (all.size() > 1 && ticker.due() && std::ranges::any_of(all, has_failed));
        },
        [&] { poll_all(left, true); });
    awaited = outer;
}

/// Returns whether all have ended. They have unless the caller does not wait, or one has failed.
[[gnu::always_inline]] inline bool finish(Requests requests, bool waits) {
    {
        const std::scoped_lock guard(matcher->transport().lock());
        matcher->transport().end_bursts();
        if (!poll_all(requests, waits) && waits) {
            wait_for_rest(requests);
        }
    }
    progress_now_and_then();
    return have_all_ended(requests);
}

/// Whether a test may return at once with nothing found. It may if some requests are active, and
/// all of those are sends or receives for which nothing has come.
[[gnu::always_inline]] inline bool is_test_in_vain(Requests requests) {
    const matching::Context* checked = nullptr;
    for (ompi_request_t* request : requests) {
        if (!is_active(request)) {
            continue;
        }
        if (request->req_type != OMPI_REQUEST_PML || has_ended(request)) {
            return false;
        }
        const matching::Context* context = static_cast<Request*>(request)->context;
        if (std::exchange(checked, context) != context && !is_in_vain(*context)) {
            return false;
        }
    }
    return checked != nullptr;
}

/// Makes progress once, and returns whether the request has ended.
[[gnu::always_inline]] inline bool look_at(ompi_request_t* request) {
    if (is_test_in_vain({&request, 1})) {
        return false;
    }
    if (finish({&request, 1}, false)) {
        return true;
    }
    if (request->req_type == OMPI_REQUEST_PML) {
        progress_in_loop();
    } else {
        opal_progress();
    }
    return has_ended(request);
}

/// Returns the first active request that has ended, or else the end.
std::size_t finish_any(Requests requests, bool waits) {
    std::size_t index = 0;
    const auto has_one_ended = [&] {
        index = std::ranges::find_if(requests,
                                     [](const ompi_request_t* request) {
                                         return has_ended(request) && is_active(request);
                                     }) -
                requests.begin();
        return index < requests.size();
    };
    const auto look = [&] {
        const matching::Request* first = part_of(requests.front());
        matcher->poll_any(waits, first != nullptr && !first->is_over
                                     ? matching::Matcher::likely_size_for(*first)
                                     : 0);
        matcher->transport().run_completions();
    };
    {
        const std::scoped_lock guard(matcher->transport().lock());
        matcher->transport().end_bursts();
        if (!has_one_ended() && std::ranges::any_of(requests, is_active) &&
            (look(), !has_one_ended()) && waits) {
            matcher->transport().whole().wait(awaited_by(requests), has_one_ended, look);
        }
    }
    progress_now_and_then();
    return index;
}

/// Whether a request that has ended needs nothing more than dispose(). Open MPI sees to the others.
bool is_simple(const ompi_request_t* request) {
    return request == &ompi_request_empty || request == &ompi_request_null.request ||
           (request->req_type == OMPI_REQUEST_PML && request->req_status.MPI_ERROR == MPI_SUCCESS &&
            is_active(request));
}

[[gnu::always_inline]] inline void dispose(ompi_request_t*& request, ompi_status_public_t* status) {
    if (status != nullptr) {  // MPI leaves its error as it is
        const int error = status->MPI_ERROR;
        *status = request != &ompi_request_null.request ? request->req_status : ompi_status_empty;
        status->MPI_ERROR = error;
    }
    if (request->req_persistent) {
        request->req_state = OMPI_REQUEST_INACTIVE;
    } else if (ompi_request_t* ended = std::exchange(request, &ompi_request_null.request);
               ended->req_type == OMPI_REQUEST_PML) {
        static_cast<Request*>(ended)->drop_reference();
    }
}

/// Returns false, and has done nothing, unless all are simple.
[[gnu::always_inline]] inline bool dispose_all(std::span<ompi_request_t*> requests,
                                               ompi_status_public_t* statuses) {
    if (!std::ranges::all_of(requests, is_simple)) {
        return false;
    }
    for (ompi_request_t*& request : requests) {
        dispose(request, statuses);
        if (statuses != nullptr) {
            statuses++->MPI_ERROR = MPI_SUCCESS;
        }
    }
    return true;
}

int wait(ompi_request_t** request, ompi_status_public_t* status) noexcept {
    if (!finish({request, 1}, true) || !is_simple(*request)) {
        return usual.req_wait(request, status);
    }
    dispose(*request, status);
    return OMPI_SUCCESS;
}

int test(ompi_request_t** request, int* flag, ompi_status_public_t* status) noexcept {
    *flag = look_at(*request) ? 1 : 0;
    if (*flag != 0 && !is_simple(*request)) {
        return usual.req_test(request, flag, status);
    }
    if (*flag != 0) {
        dispose(*request, status);
    }
    return OMPI_SUCCESS;
}

int wait_all(std::size_t count, ompi_request_t** requests,
             ompi_status_public_t* statuses) noexcept {
    return finish({requests, count}, true) && dispose_all({requests, count}, statuses)
               ? OMPI_SUCCESS
               : usual.req_wait_all(count, requests, statuses);
}

int test_all(std::size_t count, ompi_request_t** requests, int* flag,
             ompi_status_public_t* statuses) noexcept {
    if (is_test_in_vain({requests, count})) {
        *flag = 0;
        return OMPI_SUCCESS;
    }
    *flag = finish({requests, count}, false) && dispose_all({requests, count}, statuses) ? 1 : 0;
    return *flag != 0 ? OMPI_SUCCESS : usual.req_test_all(count, requests, flag, statuses);
}

int wait_any(std::size_t count, ompi_request_t** requests, int* index,
             ompi_status_public_t* status) noexcept {
    const std::size_t found = finish_any({requests, count}, true);
    if (found == count || !is_simple(requests[found])) {
        return usual.req_wait_any(count, requests, index, status);
    }
    *index = static_cast<int>(found);
    dispose(requests[found], status);
    return OMPI_SUCCESS;
}

int test_any(std::size_t count, ompi_request_t** requests, int* index, int* flag,
             ompi_status_public_t* status) noexcept {
    if (is_test_in_vain({requests, count})) {
        *index = MPI_UNDEFINED;
        *flag = 0;
        return OMPI_SUCCESS;
    }
    finish_any({requests, count}, false);
    return usual.req_test_any(count, requests, index, flag, status);
}

/// With one request at an end, Open MPI's test does all that its wait would, at less cost.
template <bool waits>
int finish_some(std::size_t count, ompi_request_t** requests, int* ended, int* indices,
                ompi_status_public_t* statuses) noexcept {
    if (!waits && is_test_in_vain({requests, count})) {
        *ended = 0;
        return OMPI_SUCCESS;
    }
    finish_any({requests, count}, waits);
    return usual.req_test_some(count, requests, ended, indices, statuses);
}

}  // namespace

void take_over_waits() {
    patches::replace_request_functions({.req_test = test,
                                        .req_test_any = test_any,
                                        .req_test_all = test_all,
                                        .req_test_some = finish_some<false>,
                                        .req_wait = wait,
                                        .req_wait_any = wait_any,
                                        .req_wait_all = wait_all,
                                        .req_wait_some = finish_some<true>});
}

void await(ompi_request_t& request) noexcept {
    ompi_request_t* const one = &request;
    finish({&one, 1}, true);
}

matching::Request* blocked_on() noexcept {
    return awaited != nullptr && !have_all_ended(*awaited) ? part_of(awaited->front()) : nullptr;
}

}  // namespace vrdma::pml
