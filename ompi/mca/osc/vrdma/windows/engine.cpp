// The life of a window, the start of an access, and what the transport asks of the engine.
#include "ompi/mca/osc/vrdma/windows/engine.hpp"

namespace vrdma::windows {
namespace {

// Once this many operations are waiting for room in the lane, the call that starts the next one
// waits too.
constexpr std::size_t most_unsent = 1024;

const char* epoch_of(const Partner& partner) {
    const Window& window = partner.window;
    if (partner.lock != LockKind::none) {
        return partner.lock == LockKind::shared ? "shared lock" : "exclusive lock";
    }
    if (window.locks_all) {
        return "lock of all";
    }
    return window.started.is_open || window.exposed.is_open ? "post and start" : "fence";
}

}  // namespace

Engine::Engine(Transport& transport, Awaited awaited) : transport_(transport), awaited_(awaited) {
    transport_.attach_windows(this);
}

Engine::~Engine() {
    // A program need not free its windows, and peers may still be sending their last unlocks.
    const std::scoped_lock guard(lock_);
    transport_.attach_windows(nullptr);
    expect_access(nullptr, 0);
    for (auto& [id, window] : windows_) {
        while (!window.regions.empty()) {
            target_.detach(window, from_wire(window.regions.begin()->first));
        }
    }
}

Window& Engine::open(Host& host, std::uint64_t id, int my_rank, bool is_dynamic, std::size_t unit) {
    const std::scoped_lock guard(lock_);
    const auto [entry, is_new] = windows_.try_emplace(id, host, id, my_rank, is_dynamic, unit);
    assert(is_new);
    transport_.count_windows(1);
    return entry->second;
}

void Engine::share(Window& window, const SharedWindow& shared) noexcept {
    const std::scoped_lock guard(lock_);
    // Meeting a rank drops the lock, so the window changes only once all have been met.
    std::vector<Partner*> by_rank(shared.ranks());
    for (int rank = 0; rank < shared.ranks(); ++rank) {
        by_rank[rank] = meet(window, rank);
    }
    window.by_rank = std::move(by_rank);
    window.is_mapped = !shared.parts().empty();
    transport_.count_windows(window.is_mapped ? -1 : 0);
    window.lock = &shared.control_of(window.my_rank).lock;
    for (int rank = 0; rank < shared.ranks(); ++rank) {
        Partner& partner = *window.by_rank[rank];
        partner.control = &shared.control_of(rank);
        partner.held = &shared.hold(rank, window.my_rank);
        partner.holds = &shared.hold(window.my_rank, rank);
        if (window.is_mapped) {
            const SharedWindow::Part& part = shared.parts()[rank];
            partner.location = {window.id, to_wire(shared.base_of(rank)), part.size, part.unit, {}};
        }
    }
}

void Engine::close(Window& window) noexcept {
    const std::scoped_lock guard(lock_);
    transport_.whole().wait(awaited_,
                            [&] { return window.jobs.empty(); });  // of a peer that was lost
    for (Partner* partner : std::exchange(window.lock_queue, {})) {
        locks_.abandon(*partner);
    }
    progress();  // which takes it off the lists of work
    while (!window.regions.empty()) {
        target_.detach(window, from_wire(window.regions.begin()->first));
    }
    last_window_ = nullptr;
    transport_.count_windows(window.is_mapped ? 0 : -1);
    windows_.erase(std::uint64_t{window.id});
}

Error Engine::attach(Window& window, Payload memory) noexcept {
    const std::scoped_lock guard(lock_);
    if (memory.device != nullptr) {
        transport_.copier().follow_kernels(memory);
    }
    transport_.whole().wait(Awaited::others, [&] {
        return transport_.copier().poll_kernels(memory) != Result::pending;
    });
    return Target::attach(window, memory);
}

Error Engine::detach(Window& window, const void* base) noexcept {
    const std::scoped_lock guard(lock_);
    return target_.detach(window, base);
}

Partner* Engine::meet(Window& window, int rank) noexcept {
    lock_.unlock();
    Peer* peer = window.host.find_peer(rank);
    lock_.lock();
    if (peer == nullptr) {
        return nullptr;
    }
    // The first look at a local peer maps its segment, which will tell how it has ended.
    peer->lane.is_present(*peer);
    return window.ranks[rank] = &window.partner_for(*peer);
}

Error Engine::locate(Partner& partner, std::uint64_t address, std::uint64_t size) noexcept {
    constexpr const char* step = "window, waiting to learn where it is";
    // One question at a time, so that each thread gets the answer to its own.
    if (const Error error = wait_for_peer(partner, step, [&] { return !partner.is_locating; });
        error != Error::none || (partner.location && !partner.window.is_dynamic)) {
        return error;
    }
    partner.is_locating = true;
    partner.location.reset();
    tell(transport_, partner.peer, tag::signal,
         Signal{partner.window.id, Verb::locate, address, size});
    const Error error = wait_for_peer(partner, step, [&] { return partner.location.has_value(); });
    partner.is_locating = false;
    return error;
}

/// A dynamic window's regions come and go, so the target is asked each time. For one short message
/// that would double the time, and the target checks it instead.
inline Error Engine::place(Partner& to, Operation& operation) noexcept {
    const bool is_dynamic = to.window.is_dynamic;
    operation.address = operation.displacement;
    if (is_dynamic && Origin::is_one_message(operation, to.peer)) {
        return Error::none;
    }
    const auto span = static_cast<std::uint64_t>(operation.high - operation.low);
    if (is_dynamic || !to.location) {
        if (const Error error = locate(to, operation.address + operation.low, span);
            error != Error::none) {
            return error;
        }
    }
    const Location& location = *to.location;
    if (location.handle.access == Access::all) {  // a range in several regions has none
        operation.handle = location.handle;
    }
    const bool is_within = is_dynamic ? holds(location, operation.address + operation.low, span)
                                      : find_address(location, operation.displacement,
                                                     operation.low, span, operation.address);
    return is_within ? Error::none : Error::range;
}

Error Engine::start(Window& window, int rank, Operation& operation) noexcept {
    Partner* to = partner_for(window, rank);
    Error error = to == nullptr ? Error::lost : enter_epoch(*to);
    if (error == Error::none && operation.size > 0) {
        wait_until(*to, "window, waiting for room",
                   [to] { return to->unsent_count < most_unsent; });
        error = place(*to, operation);
    }
    if (error == Error::none && operation.size > 0) {
        // On Open MPI's own windows a rank has the result of a fetch from itself at once, and some
        // programs free its buffer before the epoch ends. So this call waits for it, unless it or
        // an earlier operation may be waiting for a kernel.
        const bool waits = operation.result.size > 0 && to->peer.id == transport_.services().me &&
                           operation.result.device == nullptr &&
                           operation.origin.device == nullptr && to->operations.empty();
        origin_.start(*to, operation);
        if (!window.is_mapped || !to->operations.empty()) {
            transport_.services().alarm.set();
        }
        transport_.run_completions();
        if (waits) [[unlikely]] {
            await_operations(*to, origin_.next_number(), 0);
        }
        return Error::none;
    }
    std::unique_ptr<Operation::Attachment> attachment = std::move(operation.attachment);
    origin_.discard(operation);
    if (attachment) {
        const Lock::Dropped dropped(lock_);
        attachment->finish(error);
        attachment.reset();
    }
    return error;
}

bool Engine::on_signal(Partner& from, Bytes message) noexcept {
    const auto signal = decode<Signal>(message);
    if (!signal) {
        return false;
    }
    switch (signal->verb) {
        case Verb::locate:
            target_.on_locate(from, *signal);
            return true;
        case Verb::lock_shared:
            return locks_.on_request(from, LockKind::shared);
        case Verb::lock_exclusive:
            return locks_.on_request(from, LockKind::exclusive);
        case Verb::grant:
            return from.has_asked_for_lock && !std::exchange(from.has_lock, true);
        case Verb::unlock:
            locks_.on_unlock(from);
            return true;
        case Verb::post:
            ++from.posts;
            return true;
        case Verb::complete:
            ++from.completes;
            return true;
    }
    return false;
}

bool Engine::receive(Peer& from, Tag tag, Bytes message) noexcept {
    if (message.size() < sizeof(std::uint64_t)) {
        return false;
    }
    if (transport_.services().settings.trace) [[unlikely]] {
        trace(transport_, from, "gets ", tag, " from");
    }
    if (const auto id = load<std::uint64_t>(message);
        last_window_ == nullptr || last_window_->id != id) {
        const auto found = windows_.find(id);
        if (found == windows_.end()) {
            return true;  // an unlock needs no answer, and so may come after its window has gone
        }
        last_window_ = &found->second;
    }
    Partner& partner = last_window_->partner_for(from);
    switch (tag) {
        case tag::access: {
            const bool is_sound = target_.on_access(partner, message);
            expect_access(message.size() > processor.longest_fetched ? &from : nullptr,
                          message.size());
            busy = busy || !target_.idle();
            return is_sound;
        }
        case tag::reply:
            return origin_.on_reply(partner, message);
        case tag::signal: {
            const bool is_sound = on_signal(partner, message);
            busy = busy || !locks_.idle();
            return is_sound;
        }
        default:
            partner.location = decode<Location>(message);
            return partner.location && partner.is_locating;
    }
}

void Engine::on_loss(Peer& peer) noexcept {
    lost_.push_back(&peer);
    busy = true;
}

int Engine::progress() noexcept {
    for (Peer* peer : std::exchange(lost_, {})) {
        for (auto& [id, window] : windows_) {
            if (const auto found = window.partners.find(peer); found != window.partners.end()) {
                origin_.abandon(found->second);
                locks_.abandon(found->second);
            }
        }
    }
    const int count = origin_.progress() + target_.progress() + locks_.progress();
    busy = !lost_.empty() || !origin_.idle() || !target_.idle() || !locks_.idle();
    return count;
}

void Engine::list_peers(std::vector<Peer*>& peers) noexcept {
    for (auto& [id, window] : windows_) {
        for (auto& [peer, partner] : window.partners) {
            const bool is_in_the_way =
                *partner.holds != LockKind::none && !window.lock_queue.empty();
            if (partner.waiters > 0 || !partner.operations.empty() || is_in_the_way ||
                (partner.is_exposed && partner.completes == 0)) {
                peers.push_back(peer);
            }
        }
    }
}

void Engine::visit_pending(const VisitPending& visit) {
    const auto show = [&](const char* what, Peer* peer, std::uint32_t& first_seen,
                          std::string name) {
        visit({what, peer, &first_seen, std::move(name), Pending::any, 0, false});
    };
    for (auto& [id, window] : windows_) {
        if (window.collective_step != nullptr) {
            show(window.collective_step, nullptr, window.first_seen, window.host.name());
        }
        for (auto& [peer, partner] : window.partners) {
            if (partner.waiters > 0) {
                show(partner.awaited_step, peer, partner.first_seen,
                     window.host.name() + " (" + epoch_of(partner) + ')');
            } else if (*partner.holds != LockKind::none && !window.lock_queue.empty()) {
                show("window, locked while others wait", peer, partner.first_seen,
                     window.host.name());
            }
        }
    }
}

}  // namespace vrdma::windows
