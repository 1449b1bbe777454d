// Synchronisation: locks, flushes, fences, and post, start, complete and wait.
#include <memory_resource>

#include "ompi/mca/osc/vrdma/windows/engine.hpp"

namespace vrdma::windows {
namespace {

bool is_passive(const Window& window) {
    return window.locks_all || window.locks > 0;
}

Error first_of(Error one, Error other) {
    return one != Error::none ? one : other;
}

}  // namespace

[[gnu::noinline]] void Engine::signal(Partner& to, Verb verb) noexcept {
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

Error Engine::lock_for_all(Partner& to) noexcept {
    if (!to.has_asked_for_lock) {
        to.window.locked_by_all.push_back(&to);
    }
    return acquire(to, LockKind::shared);
}

void Engine::await_operations(Partner& partner, std::uint64_t later,
                              std::uint64_t replies) noexcept {
    wait_until(partner, "window, waiting for accesses to complete", [&] {
        return partner.replies >= replies &&
               (partner.operations.empty() || partner.operations.front()->number >= later);
    });
}

Error Engine::finish_each(std::span<Partner* const> partners, bool remote) noexcept {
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
    transport_.run_completions();
    // Other threads may have started accesses meanwhile, or flushed.
    for (Partner* partner : partners) {
        if (Link<1>& link = *partner; link.is_linked() && partner->is_flushed()) {
            link.unlink();
        }
    }
    return error;
}

[[gnu::noinline]] Error Engine::finish_all(Window& window, bool remote) noexcept {
    std::array<std::byte, 256> on_stack;  // NOLINT: it is written before it is read
    std::pmr::monotonic_buffer_resource memory(on_stack.data(), on_stack.size());
    std::pmr::vector<Partner*> partners(&memory);
    for (Partner* partner = window.touched.front(); partner != nullptr;
         partner = window.touched.after(*partner)) {
        partners.push_back(partner);
    }
    return finish_each(partners, remote);
}

[[gnu::always_inline]] inline Error Engine::finish(Window& window, std::optional<int> rank,
                                                   bool remote) noexcept {
    Error error = Error::none;
    if (!window.touched.empty() && !rank) {
        error = finish_all(window, remote);
    } else if (Partner* partner = window.touched.empty() ? nullptr : window.known_partner(*rank)) {
        error = finish_each({&partner, 1}, remote);
    }
    publish(window, remote);
    return error;
}

Error Engine::wait_and_lock(Window& window, int rank, LockKind kind, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* partner = partner_for(window, rank);
    if (partner == nullptr) {
        return Error::lost;
    }
    if (!window.may_lock(*partner)) {
        return Error::epoch;
    }
    window.open_lock_epoch(*partner, kind);
    const Error error = unchecked ? Error::none : acquire(*partner, kind);
    if (error != Error::none) {
        window.close_lock_epoch(*partner);
    }
    return error;
}

Error Engine::wait_and_unlock(Window& window, int rank) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* partner = partner_for(window, rank);
    if (partner == nullptr || partner->lock == LockKind::none) {
        return Error::epoch;
    }
    const Error error = finish(window, rank, true);
    release(*partner);
    window.close_lock_epoch(*partner);
    return error;
}

/// A peer's lock is taken at the first access to it, so the cost does not grow with the job. This
/// rank's own is taken now, as it may use loads and stores.
Error Engine::lock_all(Window& window, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    Partner* self = partner_for(window, window.my_rank);
    if (window.has_active_epoch() || is_passive(window)) {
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
    const Error error = finish(window, std::nullopt, true);
    for (Partner* partner : window.locked_by_all) {
        release(*partner);
    }
    window.locked_by_all.clear();
    window.locks_all = false;
    return error;
}

[[gnu::flatten]] Error Engine::wait_and_flush(Window& window, std::optional<int> rank,
                                              bool remote) noexcept {
    const std::scoped_lock guard(lock_);
    return may_flush(window, rank) ? finish(window, rank, remote) : Error::epoch;
}

Error Engine::fence(Window& window, bool opens, bool last,
                    const std::function<bool()>& barrier) noexcept {
    const std::scoped_lock guard(lock_);
    if (!last && (is_passive(window) || window.started.is_open || window.exposed.is_open)) {
        return Error::epoch;
    }
    const Error error = finish(window, std::nullopt, true);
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

bool Engine::open_group(Window& window, Window::Group& group, std::span<const int> ranks) noexcept {
    group.members.clear();
    for (const int rank : ranks) {
        if (group.members.emplace_back(partner_for(window, rank)) == nullptr) {
            return false;
        }
    }
    group.is_open = true;
    return true;
}

Error Engine::start_group(Window& window, std::span<const int> ranks, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    if (window.has_active_epoch() || is_passive(window)) {
        return Error::epoch;
    }
    if (!open_group(window, window.started, ranks)) {
        return Error::lost;
    }
    window.is_fenced = false;
    Error error = Error::none;
    for (Partner* partner : window.started.members) {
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
    if (!window.started.is_open) {
        return Error::epoch;
    }
    // The signal follows the accesses in order, so they need no receipt if their target carries
    // each out as it comes, and cannot refuse it.
    const bool needs_receipts =
        window.is_mapped || window.is_dynamic ||
        std::ranges::any_of(window.started.members, [](const Partner* partner) {
            return partner->location && partner->location->handle.on_device != 0;
        });
    const Error error = finish(window, std::nullopt, needs_receipts);
    for (Partner* partner : window.started.members) {
        partner->is_started = false;
        signal(*partner, Verb::complete);
    }
    window.started.is_open = false;
    return error;
}

Error Engine::post(Window& window, std::span<const int> ranks, bool unchecked) noexcept {
    const std::scoped_lock guard(lock_);
    if (window.exposed.is_open) {
        return Error::epoch;
    }
    if (!open_group(window, window.exposed, ranks)) {
        return Error::lost;
    }
    for (Partner* partner : window.exposed.members) {
        partner->is_exposed = true;
        if (!unchecked) {
            signal(*partner, Verb::post);
        }
    }
    return Error::none;
}

Error Engine::wait(Window& window, bool* has_ended) noexcept {
    const std::scoped_lock guard(lock_);
    if (!window.exposed.is_open) {
        return Error::epoch;
    }
    if (has_ended != nullptr) {
        *has_ended = std::ranges::all_of(window.exposed.members, [](const Partner* partner) {
            return partner->completes > 0 || partner->peer.lost;
        });
        if (!*has_ended) {
            return Error::none;
        }
    }
    Error error = Error::none;
    for (Partner* partner : window.exposed.members) {
        error = first_of(error, wait_for_peer(*partner, "window, waiting for a complete",
                                              [partner] { return partner->completes > 0; }));
        partner->completes -= partner->completes > 0 ? 1 : 0;
        partner->is_exposed = false;
    }
    window.exposed.is_open = false;
    return error;
}

}  // namespace vrdma::windows
