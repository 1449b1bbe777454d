// MPI's windows on the transport, as the glue sees them. It needs no matching layer, and so serves
// jobs under ob1 too.
//
// Any thread may make any call. A call that must wait for a peer makes progress meanwhile.
#pragma once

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
    /// Makes it a mapped window. `shared` must outlive it, and a lane must reach all of its ranks.
    void map(Window& window, const SharedWindow& shared) noexcept;
    /// The caller has made sure that no peer has an access under way.
    void close(Window& window) noexcept;
    /// Device memory is attached once the kernels that came before have run.
    Error attach(Window& window, Payload memory) noexcept;
    Error detach(Window& window, const void* base) noexcept;

    /// Has `describe(Operation&)` fill in an operation, and starts it. After an error no byte has
    /// changed, and the operation's attachment has been told.
    template <typename Describe>
    Error start(Window& window, int rank, Describe describe) noexcept {
        const std::scoped_lock guard(lock_);
        Operation& operation = origin_.make_operation();
        describe(operation);
        return start(window, rank, operation);
    }

    // The rest are in epochs.cpp, and are MPI's calls of the same names. With `unchecked`, the
    // program has given MPI_MODE_NOCHECK.

    Error lock(Window& window, int rank, LockKind kind, bool unchecked) noexcept;
    Error unlock(Window& window, int rank) noexcept;
    Error lock_all(Window& window, bool unchecked) noexcept;
    Error unlock_all(Window& window) noexcept;
    /// Flushes that rank, or all if none is given. Unless it is `remote`, it waits only until the
    /// origin's buffers are free.
    Error flush(Window& window, std::optional<int> rank, bool remote) noexcept;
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
    bool receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void transferred(Transfer& transfer) noexcept override { origin_.transferred(transfer); }
    int progress() noexcept override;
    void tick() noexcept override {}
    void list_peers(std::vector<Peer*>& peers) noexcept override;
    void visit_pending(const VisitPending& visit) override;
    void on_loss(Peer& peer) noexcept override;

    // The callers of these hold the lock just once.

    /// Null if no lane reaches it.
    Partner* partner_for(Window& window, int rank) noexcept;
    bool on_signal(Partner& from, Bytes message) noexcept;
    Error start(Window& window, int rank, Operation& operation) noexcept;
    /// Sets the operation's target address, and the handle of its range if that is known.
    Error place(Partner& to, Operation& operation) noexcept;
    Error locate(Partner& partner, std::uint64_t address, std::uint64_t size) noexcept;
    /// Checks that an epoch covers an access. After MPI_Win_lock_all, it takes this peer's lock at
    /// the first access.
    Error enter_epoch(Partner& to) noexcept;
    Error acquire(Partner& partner, LockKind kind) noexcept;
    void release(Partner& partner) noexcept;
    void signal(Partner& to, Verb verb) noexcept;
    /// Waits until the operations with numbers below `later` have ended, and so many replies have
    /// come in all.
    void await_operations(Partner& partner, std::uint64_t later, std::uint64_t replies) noexcept;
    /// Waits for the operations that have been started, and returns their first error.
    Error finish(std::span<Partner* const> partners, bool remote) noexcept;
    Error finish_all(Window& window, bool remote) noexcept;
    /// Empty if some rank cannot be reached.
    std::optional<std::vector<Partner*>> partners_for(Window& window,
                                                      std::span<const int> ranks) noexcept;

    /// Makes progress until `done()`. `step` says what for, in the report.
    template <typename Done>
    void wait_until(Partner& partner, const char* step, Done done) noexcept {
        if (done()) {
            return;
        }
        const auto look = [&] {
            const bool is_done = transport_.poll(
                &partner.peer, true, 0, [](Peer&, RingMessage) { return false; }, done);
            transport_.run_completions();
            return is_done;
        };
        if (look() && done()) {
            return;
        }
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
    std::unordered_map<std::uint64_t, Window> windows_;
    Window* last_window_ = nullptr;
    std::vector<Peer*> lost_;  // whose operations have yet to be failed
};

}  // namespace vrdma::windows
