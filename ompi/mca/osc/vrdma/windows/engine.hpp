// MPI's windows on the transport, as the glue sees them. It needs no matching layer, and so serves
// jobs under ob1 too.
//
// Any thread may make any call. A call that must wait for a peer makes progress meanwhile.
#pragma once

#include "ompi/mca/osc/vrdma/windows/latch.hpp"
#include "ompi/mca/osc/vrdma/windows/locks.hpp"
#include "ompi/mca/osc/vrdma/windows/origin.hpp"
#include "ompi/mca/osc/vrdma/windows/target.hpp"

namespace vrdma::windows {

class Engine final : Protocol {
  public:
    /// `awaited` is what its waits are for. Under ob1, other BTLs must be polled during them.
    Engine(Transport& transport, Awaited awaited);
    Engine(const Engine&) = delete;
    Engine& operator=(const Engine&) = delete;
    ~Engine();

    /// No peer may access the window before this has returned.
    Window& open(Host& host, std::uint64_t id, int my_rank, bool is_dynamic, std::size_t unit);
    /// Has the window keep its locks in `shared`, and makes it a mapped window if that has its data
    /// too. `shared` must outlive it, and a lane must reach all of its ranks.
    void share(Window& window, const SharedWindow& shared) noexcept;
    LockSlots& lock_slots() noexcept { return lock_slots_; }
    /// The caller has made sure that no peer has an access under way.
    void close(Window& window) noexcept;
    /// Device memory is attached once the kernels that came before have run.
    Error attach(Window& window, Payload memory) noexcept;
    Error detach(Window& window, const void* base) noexcept;

    /// In a mapped window, most accesses end within their call, and so need no Operation. This has
    /// `apply(bytes)` carry out one to the `size` bytes that start `low` bytes from the
    /// displacement. Returns false if the access must wait or has an error. It is then for start().
    template <bool is_atomic, typename Apply>
    [[gnu::always_inline]] bool apply_at_once(Window& window, int rank, std::int64_t displacement,
                                              std::int64_t low, std::size_t size,
                                              Apply apply) noexcept {
        assert(window.is_mapped && size > 0);
        Partner& to = *window.by_rank[rank];
        std::uint64_t address = 0;
        if (!find_address(*to.location, displacement, low, size, address) ||
            (is_atomic && size > Origin::longest_piece)) [[unlikely]] {
            return false;
        }
        const Lock::Held held(lock_);
        if (!to.operations.empty() || to.peer.lost || !use_epoch(window, to)) [[unlikely]] {
            return false;
        }
        if constexpr (is_atomic) {
            const Latched latched(window, to);
            apply(from_wire(address + low));
        } else {
            apply(from_wire(address + low));
        }
        ++to.accesses;
        return true;
    }

    /// Has `describe(Operation&)` fill in an operation, and starts it. It sends `size` bytes of
    /// data. After an error no byte has changed, and the operation's attachment has been told.
    template <typename Describe>
    [[gnu::always_inline]] Error start(Window& window, int rank, std::size_t size,
                                       Describe describe) noexcept {
        const std::scoped_lock guard(lock_);
        // An access that comes alone is like an answer. After a start, a signal will follow it.
        if (const Partner* to = window.known_partner(rank); to != nullptr && to->is_started) {
            to->peer.port.expect_to_send_several();
        } else if (to != nullptr && to->since_flush == 0) {
            to->peer.port.expect_to_send(sizeof(AccessHead) + size);
        }
        Operation& operation = origin_.make_operation();
        describe(operation);
        return start(window, rank, operation);
    }

    // The rest, most of which are in epochs.cpp, are MPI's calls of the same names. With
    // `unchecked`, the program has given MPI_MODE_NOCHECK.

    [[gnu::always_inline]] Error lock(Window& window, int rank, LockKind kind,
                                      bool unchecked) noexcept {
        if (!unchecked && !window.by_rank.empty()) {
            Partner& owner = *window.by_rank[rank];
            if (const Lock::Biased guard(lock_);
                guard && window.may_lock(owner) && Locks::change_at_once(window, owner, kind)) {
                owner.has_asked_for_lock = owner.has_lock = true;
                window.open_lock_epoch(owner, kind);
                return Error::none;
            }
        }
        return wait_and_lock(window, rank, kind, unchecked);
    }
    [[gnu::always_inline]] Error unlock(Window& window, int rank) noexcept {
        if (!window.by_rank.empty()) {
            Partner& owner = *window.by_rank[rank];
            if (const Lock::Biased guard(lock_);
                guard && window.touched.empty() && owner.lock != LockKind::none && owner.has_lock &&
                Locks::change_at_once(window, owner, LockKind::none)) {
                owner.has_asked_for_lock = owner.has_lock = false;
                window.close_lock_epoch(owner);
                publish(window, !Latched::is_fence);
                return Error::none;
            }
        }
        return wait_and_unlock(window, rank);
    }
    Error lock_all(Window& window, bool unchecked) noexcept;
    Error unlock_all(Window& window) noexcept;
    /// Flushes that rank, or all if none is given. Unless it is `remote`, it waits only until the
    /// origin's buffers are free.
    [[gnu::always_inline]] Error flush(Window& window, std::optional<int> rank,
                                       bool remote) noexcept {
        if (const Lock::Biased guard(lock_);
            guard && window.touched.empty() && may_flush(window, rank)) {
            publish(window, remote);
            return Error::none;
        }
        return wait_and_flush(window, rank, remote);
    }
    /// Completes all accesses, and calls `barrier`, which returns whether it has worked. The fence
    /// of MPI_Win_free is `last`, and takes a window in any state.
    Error fence(Window& window, bool opens, bool last,
                const std::function<bool()>& barrier) noexcept;
    Error start_group(Window& window, std::span<const int> ranks, bool unchecked) noexcept;
    Error complete(Window& window) noexcept;
    Error post(Window& window, std::span<const int> ranks, bool unchecked) noexcept;
    /// With a `has_ended` it is MPI_Win_test, and does not wait.
    Error wait(Window& window, bool* has_ended = nullptr) noexcept;

  private:
    // These do what the calls above could not do at once.
    [[gnu::noinline]] Error wait_and_lock(Window& window, int rank, LockKind kind,
                                          bool unchecked) noexcept;
    [[gnu::noinline]] Error wait_and_unlock(Window& window, int rank) noexcept;
    [[gnu::noinline]] Error wait_and_flush(Window& window, std::optional<int> rank,
                                           bool remote) noexcept;

    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { origin_.transferred(transfer); }
    int progress() noexcept override;
    void tick() noexcept override { expect_access(nullptr, 0); }
    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void visit_pending(const VisitPending& visit) override;
    void on_loss(Peer& peer) noexcept override;

    // The callers of these hold the lock just once.

    /// Until the next tick, every wait expects an access of that size from that peer, if there is
    /// one. That pays only for an access whose data its writer stores past the caches.
    void expect_access(Peer* from, std::size_t size) noexcept {
        if (last_origin_ != nullptr) {
            last_origin_->port.expect_unasked(0);
        }
        if ((last_origin_ = from) != nullptr) {
            from->port.expect_unasked(size);
        }
    }
    /// Null if no lane reaches it.
    Partner* partner_for(Window& window, int rank) noexcept {
        Partner* known = window.known_partner(rank);
        return known != nullptr ? known : meet(window, rank);
    }
    Partner* meet(Window& window, int rank) noexcept;
    /// Returns false, and has done nothing, unless it is a sound reply for that partner's window.
    bool take_reply(Partner& from, Bytes message) noexcept {
        return message.size() >= sizeof(Reply) && load<Reply>(message).window == from.window.id &&
               !transport_.services().settings.trace && origin_.on_reply(from, message);
    }
    bool on_signal(Partner& from, Bytes message) noexcept;
    Error start(Window& window, int rank, Operation& operation) noexcept;
    /// Sets the operation's target address, and the handle of its range if that is known.
    [[gnu::always_inline]] Error place(Partner& to, Operation& operation) noexcept;
    Error locate(Partner& partner, std::uint64_t address, std::uint64_t size) noexcept;
    /// Whether an epoch is open for an access to that partner, which then counts as made.
    [[gnu::always_inline]] static bool use_epoch(Window& window, Partner& to) noexcept {
        if (window.locks_all) [[likely]] {
            return window.skips_locks || to.has_lock;
        }
        if (to.lock != LockKind::none || to.is_started) {
            return true;
        }
        window.has_used_fence = true;
        return window.is_fenced;
    }
    /// As use_epoch(). After MPI_Win_lock_all, it takes this peer's lock at the first access.
    [[gnu::always_inline]] Error enter_epoch(Partner& to) noexcept {
        Window& window = to.window;
        return use_epoch(window, to) ? Error::none
               : window.locks_all    ? lock_for_all(to)
                                     : Error::epoch;
    }
    Error lock_for_all(Partner& to) noexcept;
    Error acquire(Partner& partner, LockKind kind) noexcept;
    void release(Partner& partner) noexcept;
    void signal(Partner& to, Verb verb) noexcept;
    /// Waits until the operations with numbers below `later` have ended, and so many replies have
    /// come in all.
    void await_operations(Partner& partner, std::uint64_t later, std::uint64_t replies) noexcept;
    [[gnu::always_inline]] static bool may_flush(Window& window, std::optional<int> rank) noexcept {
        if (window.locks_all || !rank) [[likely]] {
            return window.locks_all || window.locks > 0;
        }
        const Partner* partner = window.known_partner(*rank);
        return partner != nullptr && partner->lock != LockKind::none;
    }
    /// If the flush is `remote`, makes this rank's stores to a mapped window visible.
    [[gnu::always_inline]] static void publish(const Window& window, bool remote) noexcept {
        if (remote && window.is_mapped) {
            std::atomic_thread_fence(std::memory_order_seq_cst);
        }
    }
    /// Waits for the operations that have been started, to that rank or to all, and returns their
    /// first error.
    Error finish(Window& window, std::optional<int> rank, bool remote) noexcept;
    Error finish_all(Window& window, bool remote) noexcept;
    Error finish_each(std::span<Partner* const> partners, bool remote) noexcept;
    /// Returns false if some rank cannot be reached.
    bool open_group(Window& window, Window::Group& group, std::span<const int> ranks) noexcept;

    /// Makes progress until `done()`. `step` says what for, in the report.
    template <typename Done>
    void wait_until(Partner& partner, const char* step, Done done) noexcept {
        if (done()) {
            return;
        }
        // A reply sends nothing and keeps the lock, so it can be handled where it lies.
        const auto take = [&](Peer& from, RingMessage record) {
            return record.tag == tag::reply && &from == &partner.peer &&
                           take_reply(partner, record.bytes)
                       ? Handling::done
                       : Handling::by_lane;
        };
        const auto look = [&] {
            const bool is_done =
                transport_.poll(&partner.peer, true, partner.next_reply_size(), take, done);
            transport_.run_completions();
            return is_done;
        };
        if (!look() || !done()) [[unlikely]] {
            wait_longer(partner, step, done, look);
        }
    }
    template <typename Done, typename Look>
    [[gnu::noinline]] void wait_longer(Partner& partner, const char* step, Done done,
                                       Look look) noexcept {
        partner.first_seen = partner.waiters++ == 0 ? 0 : partner.first_seen;
        partner.awaited_step = step;
        transport_.whole().wait(awaited_, done, look);
        --partner.waiters;
    }
    /// As wait_until(), for something that only the peer can bring about. It fails if the peer is
    /// lost.
    template <typename Done>
    Error wait_for_peer(Partner& partner, const char* step, Done done) noexcept {
        wait_until(partner, step, [&] { return done() || partner.peer.lost; });
        if (done()) {
            return Error::none;
        }
        transport_.report_loss(partner.peer);
        transport_.run_completions();
        return Error::lost;
    }

    const ProtocolFace transport_;
    const Awaited awaited_;
    Lock& lock_ = transport_.lock();
    Origin origin_{transport_, *this};
    Target target_{transport_};
    Locks locks_{transport_};
    const std::size_t local_ranks_ = transport_.services().settings.local_ranks;
    LockSlots lock_slots_{SharedWindow::size_of_locks(local_ranks_), local_ranks_};
    std::unordered_map<std::uint64_t, Window> windows_;
    Window* last_window_ = nullptr;
    Peer* last_origin_ = nullptr;
    std::vector<Peer*> lost_;  // whose operations have yet to be failed
};

}  // namespace vrdma::windows
