// Synchronisation: locks, flushes, fences, and post, start, complete and wait.
#include <memory_resource>

#include "ompi/mca/osc/vrdma/windows/engine.hpp"

namespace vrdma::windows {
namespace {

bool is_passive(const Window& window) {
    return window.locks_all || window.locks > 0;
}

/// A fence opens an epoch only if an access follows it.
bool has_active_epoch(const Window& window) {
    return window.started || (window.is_fenced && window.has_used_fence);
}

Error first_of(Error one, Error other) {
    return one != Error::none ? one : other;
}

}  // namespace

void Engine::signal(Partner& to, Verb verb) noexcept {
    if (!to.peer.lost) {
        tell(transport_, to.peer, tag::signal, Signal{to.window.id, verb});
    }
}

Error Engine::acquire(Partner& partner, LockKind kind) noexcept {
    if (!std::exchange(partner.has_asked_for_lock, true)) {
        partner.has_lock = Locks::change_directly(partner, kind);
        if (!partner.has_lock) {
            signal(partner, kind == LockKind::shared ? Verb::lock_shared : Verb::lock_exclusive);
        }
    }
    return wait_for_peer(partner, "window, waiting for its lock", [&] { return partner.has_lock; });
}

void Engine::release(Partner& partner) noexcept {
    partner.has_asked_for_lock = false;
    if (std::exchange(partner.has_lock, false) &&
        !Locks::change_directly(partner, LockKind::none)) {
        signal(partner, Verb::unlock);
    }
}

Error Engine::enter_epoch(Partner& to) noexcept {
    Window& window = to.window;
    if (to.lock != LockKind::none || to.is_started) {
        return Error::none;
    }
    if (window.locks_all) {
        return window.skips_locks || to.has_lock ? Error::none : acquire(to, LockKind::shared);
    }
    window.has_used_fence = true;
    return window.is_fenced ? Error::none : Error::epoch;
}

void Engine::await_operations(Partner& partner, std::uint64_t later,
                              std::uint64_t replies) noexcept {
    wait_until(partner, "window, waiting for accesses to complete", [&] {
        return partner.replies >= replies &&
               (partner.operations.empty() || partner.operations.front()->number >= later);
    });
}

Error Engine::finish(std::span<Partner* const> partners, bool remote) noexcept {
    for (Partner* partner : partners.first(remote ? partners.size() : 0)) {
        origin_.ask_for_receipt(*partner);
    }
    const std::uint64_t later = origin_.next_number();
    Error error = Error::none;
    for (Partner* partner : partners) {
        await_operations(*partner, later, remote ? partner->replies + partner->replies_due() : 0);
        if (remote && partner->peer.lost && partner->needs_receipt) [[unlikely]] {
            transport_.report_loss(partner->peer);
            error = first_of(error, Error::lost);
        }
        error = first_of(error, std::exchange(partner->error, Error::none));
    }
    if (remote && !partners.empty() && partners.front()->window.shared != nullptr) {
        std::atomic_thread_fence(std::memory_order_seq_cst);  // which makes our stores visible
    }
    transport_.run_completions();
    return error;
}

/// Other threads may touch ranks meanwhile, or flush. So the list is shortened only afterwards.
Error Engine::finish_all(Window& window, bool remote) noexcept {
    std::array<std::byte, 256> on_stack;  // NOLINT: it is written before it is read
    std::pmr::monotonic_buffer_resource memory(on_stack.data(), on_stack.size());
    std::pmr::vector<Partner*> partners(&memory);
    for (Partner* partner = window.touched.front(); partner != nullptr;
         partner = window.touched.after(*partner)) {
        partners.push_back(partner);
    }
    const Error error = finish(partners, remote);
    for (Partner* partner : partners) {
        Link<1>& link = *partner;
        if (link.is_linked() && partner->operations.empty() && !partner->needs_receipt &&
            partner->replies_due() == 0 && partner->error == Error::none) {
            link.unlink();
        }
    }
    return error;
}

Error Engine::lock(Window& window, int rank, LockKind kind, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* partner = partner_for(window, rank);
    if (partner == nullptr) {
        return Error::lost;
    }
    if (has_active_epoch(window) || window.locks_all || partner->lock != LockKind::none) {
        return Error::epoch;
    }
    window.is_fenced = false;
    partner->lock = kind;
    ++window.locks;
    const Error error = unchecked ? Error::none : acquire(*partner, kind);
    if (error != Error::none) {
        partner->lock = LockKind::none;
        --window.locks;
    }
    return error;
}

Error Engine::unlock(Window& window, int rank) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* partner = partner_for(window, rank);
    if (partner == nullptr || partner->lock == LockKind::none) {
        return Error::epoch;
    }
    const Error error = finish({&partner, 1}, true);
    release(*partner);
    partner->lock = LockKind::none;
    --window.locks;
    return error;
}

/// A peer's lock is taken at the first access to it, so the cost does not grow with the job. This
/// rank's own is taken now, as it may use loads and stores.
Error Engine::lock_all(Window& window, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* self = partner_for(window, window.my_rank);
    if (has_active_epoch(window) || is_passive(window)) {
        return Error::epoch;
    }
    window.is_fenced = false;
    window.locks_all = true;
    window.skips_locks = unchecked;
    return self == nullptr ? Error::lost : enter_epoch(*self);
}

Error Engine::unlock_all(Window& window) noexcept {
    const std::scoped_lock guard(lock_);
    if (!window.locks_all) {
        return Error::epoch;
    }
    const Error error = finish_all(window, true);
    for (auto& [rank, partner] : window.ranks) {
        release(*partner);
    }
    window.locks_all = false;
    return error;
}

Error Engine::flush(Window& window, std::optional<int> rank, bool remote) noexcept {
    const std::scoped_lock guard(lock_);
    if (!is_passive(window)) {
        return Error::epoch;
    }
    if (!rank) {
        return finish_all(window, remote);
    }
    Partner* partner = window.known_partner(*rank);
    if (!window.locks_all && (partner == nullptr || partner->lock == LockKind::none)) {
        return Error::epoch;
    }
    return partner != nullptr ? finish({&partner, 1}, remote) : Error::none;
}

Error Engine::fence(Window& window, bool opens, bool last,
                    const std::function<bool()>& barrier) noexcept {
    const std::scoped_lock guard(lock_);
    if (!last && (is_passive(window) || window.started || window.exposed)) {
        return Error::epoch;
    }
    const Error error = finish_all(window, true);
    if (last) {  // or a rank that has forgotten to unlock would keep others from getting here
        for (auto& [rank, partner] : window.ranks) {
            release(*partner);
        }
    }
    window.is_fenced = opens;
    window.has_used_fence = false;
    window.collective_step = last ? "window, being freed" : "window, in a fence";
    window.first_seen = 0;
    lock_.unlock();
    const bool have_all_come = barrier();
    lock_.lock();
    window.collective_step = nullptr;
    return first_of(error, have_all_come ? Error::none : Error::lost);
}

std::optional<std::vector<Partner*>> Engine::partners_for(Window& window,
                                                          std::span<const int> ranks) noexcept {
    std::vector<Partner*> partners;
    for (const int rank : ranks) {
        if (partners.emplace_back(partner_for(window, rank)) == nullptr) {
            return std::nullopt;
        }
    }
    return partners;
}

Error Engine::start_group(Window& window, std::span<const int> ranks, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    if (has_active_epoch(window) || is_passive(window)) {
        return Error::epoch;
    }
    window.started = partners_for(window, ranks);
    if (!window.started) {
        return Error::lost;
    }
    window.is_fenced = false;
    Error error = Error::none;
    for (Partner* partner : *window.started) {
        partner->is_started = true;
        if (!unchecked) {
            error = first_of(error, wait_for_peer(*partner, "window, waiting for a post",
                                                  [partner] { return partner->posts > 0; }));
            partner->posts -= partner->posts > 0 ? 1 : 0;
        }
    }
    return error;
}

Error Engine::complete(Window& window) noexcept {
    const std::scoped_lock guard(lock_);
    if (!window.started) {
        return Error::epoch;
    }
    const Error error = finish_all(window, true);
    for (Partner* partner : *window.started) {
        partner->is_started = false;
        signal(*partner, Verb::complete);
    }
    window.started.reset();
    return error;
}

Error Engine::post(Window& window, std::span<const int> ranks, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    if (window.exposed) {
        return Error::epoch;
    }
    window.exposed = partners_for(window, ranks);
    if (!window.exposed) {
        return Error::lost;
    }
    for (Partner* partner : *window.exposed) {
        partner->is_exposed = true;
        if (!unchecked) {
            signal(*partner, Verb::post);
        }
    }
    return Error::none;
}

Error Engine::wait(Window& window, bool* has_ended) noexcept {
    const std::scoped_lock guard(lock_);
    if (!window.exposed) {
        return Error::epoch;
    }
    if (has_ended != nullptr) {
        *has_ended = std::ranges::all_of(*window.exposed, [](const Partner* partner) {
            return partner->completes > 0 || partner->peer.lost;
        });
        if (!*has_ended) {
            return Error::none;
        }
    }
    Error error = Error::none;
    for (Partner* partner : *window.exposed) {
        error = first_of(error, wait_for_peer(*partner, "window, waiting for a complete",
                                              [partner] { return partner->completes > 0; }));
        partner->completes -= partner->completes > 0 ? 1 : 0;
        partner->is_exposed = false;
    }
    window.exposed.reset();
    return error;
}

}  // namespace vrdma::windows
