// A mutex that costs nothing in a program without threads. Its holder may take it again.
#pragma once

#include <mutex>

namespace vrdma {

class Lock {
  public:
    /// `threaded` may turn true later, but not while the lock is held.
    explicit Lock(const bool& threaded) : threaded_(threaded) {}

    [[nodiscard]] const bool& is_needed() const noexcept { return threaded_; }

    void lock() {
        if (threaded_) {
            mutex_.lock();
        }
    }
    bool try_lock() { return !threaded_ || mutex_.try_lock(); }
    void unlock() {
        if (threaded_) {
            mutex_.unlock();
        }
    }

  private:
    const bool& threaded_;
    std::recursive_mutex mutex_;
};

}  // namespace vrdma
