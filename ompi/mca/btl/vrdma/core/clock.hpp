// Time for timeouts: good to a few milliseconds, and cheap enough to read while polling.
#pragma once

#include <chrono>
#include <ctime>

namespace vrdma {

using Millis = std::chrono::milliseconds;

inline Millis now() noexcept {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return Millis(time.tv_sec * 1000 + time.tv_nsec / 1'000'000);
}

/// Comes due at most once a period.
class Ticker {
  public:
    explicit Ticker(Millis period) : period_(period) {}

    bool due() noexcept {
        const Millis time = now();
        if (time < next_) {
            return false;
        }
        next_ = time + period_;
        return true;
    }

  private:
    Millis period_;
    Millis next_{};
};

}  // namespace vrdma
