// A mutex that costs nothing in a program without threads. Its holder may take it again.
//
// A thread that finds it taken yields and does not sleep, so giving it up is a plain store.
#pragma once

#include <atomic>
#include <cassert>
#include <mutex>
#include <thread>

namespace vrdma {

class Lock {
  public:
    /// `threaded` may turn true later, but not while the lock is held.
    explicit Lock(const bool& threaded) : threaded_(threaded) {}

    [[nodiscard]] const bool& is_needed() const noexcept { return threaded_; }

    void lock() noexcept {
        while (!try_lock()) {
            std::this_thread::yield();
        }
    }
    bool try_lock() noexcept {
        if (!threaded_) {
            return true;
        }
        const std::thread::id me = std::this_thread::get_id();
        std::thread::id found = holder_.load(std::memory_order_relaxed);
        if (found != me &&
            (found != std::thread::id() ||
             !holder_.compare_exchange_strong(found, me, std::memory_order_acquire))) {
            return false;
        }
        ++depth_;
        return true;
    }
    void unlock() noexcept {
        assert(!threaded_ || holder_.load() == std::this_thread::get_id());
        if (threaded_ && --depth_ == 0) {
            holder_.store({}, std::memory_order_release);
        }
    }

  private:
    const bool& threaded_;
    std::atomic<std::thread::id> holder_;
    unsigned depth_ = 0;
};

}  // namespace vrdma
