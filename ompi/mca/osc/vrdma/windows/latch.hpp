// A mutex between the ranks of a window, which is held only while memory is changed. It takes one
// atomic instruction. Its word names the holder, so a rank that has died does not keep it.
#pragma once

#include "ompi/mca/osc/vrdma/windows/state.hpp"

namespace vrdma::windows {

/// Holds one rank's latch. The caller holds the transport's lock, which keeps this rank's other
/// threads out.
class Latched {
  public:
    /// Whether taking a latch makes all of this rank's earlier stores visible, as a fence does.
#ifdef __x86_64__
    static constexpr bool is_fence = true;
#else
    static constexpr bool is_fence = false;
#endif

    [[gnu::always_inline]] Latched(const Window& window, const Partner& owner) noexcept
        : latch_(owner.control->latch) {
        assert(&owner.window == &window);
        if (!take(latch_, nobody, window)) [[unlikely]] {
            wait_and_take(latch_, window);
        }
    }
    Latched(const Latched&) = delete;
    Latched& operator=(const Latched&) = delete;
    [[gnu::always_inline]] ~Latched() {
        latch_.store(nobody, std::memory_order_release);
    }

    /// Returns `change()`, which runs under the latch, or false at once if another rank has that.
    template <typename Change>
    [[gnu::always_inline]] static bool if_free(const Window& window, const Partner& owner,
                                               Change change) noexcept {
        std::atomic<int>& latch = owner.control->latch;
        if (!take(latch, nobody, window)) [[unlikely]] {
            return false;
        }
        const Latched latched(latch);
        return change();
    }

  private:
    static constexpr int nobody = SharedWindow::Control::nobody;

    explicit Latched(std::atomic<int>& taken) noexcept : latch_(taken) {}
    [[gnu::always_inline]] static bool take(std::atomic<int>& latch, int holder,
                                            const Window& window) noexcept {
        return latch.compare_exchange_strong(holder, window.my_rank);
    }
    static void wait_and_take(std::atomic<int>& latch, const Window& window) noexcept;

    std::atomic<int>& latch_;
};

}  // namespace vrdma::windows
