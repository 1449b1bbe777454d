// The locks of passive-target epochs. Each rank grants its own to those that ask, in their order.
//
// A shared lock cannot simply queue behind an exclusive one that waits: the present holders may be
// waiting for the rank that asks, and all would hang. Nor can it always go first, or the exclusive
// one would starve. So readers are held back for a while. If the holders outstay that, readers may
// pass until those holders have left, and then they are held back again.
#pragma once

#include <vector>

#include "ompi/mca/osc/vrdma/windows/latch.hpp"

namespace vrdma::windows {

/// The caller of each function holds the transport's lock.
class Locks {
  public:
    explicit Locks(ProtocolFace transport) : transport_(transport) {}

    /// Takes a peer's lock that lies in shared memory, or with LockKind::none gives it up. Returns
    /// false if the peer must be asked to do that.
    static bool change_directly(Partner& owner, LockKind kind) noexcept {
        if (owner.control == nullptr) {
            return false;
        }
        const Latched latched(owner.window, owner);
        return change_latched(owner, kind);
    }
    /// The same, but it also returns false rather than wait for the latch.
    [[gnu::always_inline]] static bool change_at_once(const Window& window, Partner& owner,
                                                      LockKind kind) noexcept {
        return Latched::if_free(window, owner, [&] { return change_latched(owner, kind); });
    }

    /// Returns false if that peer already has the lock or waits for it.
    bool on_request(Partner& from, LockKind kind) noexcept;
    void on_unlock(Partner& from) noexcept;
    /// Takes back the lock from a peer that has been lost.
    void abandon(Partner& partner) noexcept;

    /// Whether no reader is being held back, which only the clock might end.
    [[nodiscard]] bool idle() const noexcept { return holding_back_.empty(); }
    int progress() noexcept;

  private:
    [[gnu::always_inline]] static bool change_latched(Partner& owner, LockKind kind) noexcept {
        LockState& lock = owner.control->lock;
        // A lock that is still held is one whose unlock is on its way to the owner.
        if (lock.has_queue ||
            (kind != LockKind::none && (*owner.held != LockKind::none || !lock.admits(kind)))) {
            return false;
        }
        lock.change(*owner.held, kind);
        return true;
    }
    /// Returns how many it has granted.
    int grant(Window& window) noexcept;
    static bool holds_readers_back(Window& window) noexcept;

    const ProtocolFace transport_;
    std::vector<Window*> holding_back_;
};

}  // namespace vrdma::windows
