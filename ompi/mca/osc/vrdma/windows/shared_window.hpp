// The memory of a window that is mapped into all of its ranks. An origin carries out its own
// accesses there, and takes any lock that nobody waits for, so it needs nothing of the target.
#pragma once

#include <pthread.h>

#include <span>
#include <vector>

#include "memory/shared_memory.hpp"
#include "ompi/mca/osc/vrdma/windows/lock_state.hpp"

namespace vrdma::windows {

/// A mutex between processes, which a rank that dies does not keep. It is held only while memory
/// is changed, never during a wait.
class Latch {
  public:
    Latch() noexcept;
    void lock() noexcept;
    void unlock() noexcept { pthread_mutex_unlock(&mutex_); }

  private:
    pthread_mutex_t mutex_{};
};

class SharedWindow {
  public:
    /// What one rank has asked for.
    struct Part {
        std::uint64_t size;
        std::uint64_t unit;       // of displacements
        std::uint64_t alignment;  // a power of two; 1 puts it right behind the part before it
    };
    /// One rank's bookkeeping. The latch covers its lock, and makes accumulates to it atomic.
    struct alignas(cache_line) Control {
        Latch latch;
        LockState lock;
    };

    explicit SharedWindow(std::vector<Part> parts);

    /// One rank makes the memory, and the others attach it by the id that this returns. Both throw
    /// std::system_error.
    int make();
    void attach(int id);

    [[nodiscard]] std::span<const Part> parts() const noexcept { return parts_; }
    [[nodiscard]] std::byte* base_of(int rank) const noexcept {
        return memory_.get() + offsets_[rank];
    }
    [[nodiscard]] Control& control_of(int rank) const noexcept {
        return *reinterpret_cast<Control*>(memory_.get() + rank * control_size());
    }
    /// How that holder holds that owner's lock.
    [[nodiscard]] LockKind& hold(int owner, int holder) const noexcept {
        return reinterpret_cast<LockKind*>(&control_of(owner) + 1)[holder];
    }

  private:
    [[nodiscard]] std::size_t control_size() const noexcept;
    /// Keeps the memory at an address that suits the largest alignment.
    void place(Mapping memory);

    const std::vector<Part> parts_;
    std::vector<std::size_t> offsets_;
    std::size_t size_ = 0;
    std::size_t alignment_ = 1;
    Mapping memory_;
};

}  // namespace vrdma::windows
