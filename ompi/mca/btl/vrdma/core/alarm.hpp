// How the transport tells its background thread that there may be work, at the cost of one load.
//
// To wake a thread takes microseconds, and most of what a program starts is finished by its own
// MPI_Wait. So a call only sets a timer, unless that is running already.
#pragma once

#include <sys/timerfd.h>

#include <atomic>
#include <chrono>
#include <optional>

#include "core/thread.hpp"

namespace vrdma {

/// Any thread may make any call.
class Alarm {
  public:
    using Micros = std::chrono::microseconds;

    /// An alarm that is not `wanted` does nothing. Throws std::system_error.
    explicit Alarm(bool wanted) : is_set_(!wanted) {
        if (wanted) {
            timer_.emplace("timerfd_create",
                           timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
        }
    }

    /// Starts the timer, unless it is already running.
    [[gnu::always_inline]] void set() noexcept {
        if (!is_set_.load(std::memory_order_relaxed)) [[unlikely]] {
            ring_after(delay.load(std::memory_order_relaxed));
        }
    }
    void ring() noexcept { ring_after(Micros(1)); }

    /// This descriptor is readable from when the alarm rings until stop().
    [[nodiscard]] int descriptor() const noexcept { return timer_->number; }
    void stop() noexcept {
        std::uint64_t rings = 0;
        if (read(descriptor(), &rings, sizeof rings) > 0) {
            is_set_ = false;
        }
    }

    /// Set while the rank is in a wait that makes progress. That tells the thread to keep out even
    /// if the rank has lost its core. With several threads in waits, it may be false too early.
    std::atomic<bool> is_rank_waiting = false;
    std::atomic<Micros> delay{Micros(100)};  // less than a second

  private:
    [[gnu::noinline]] void ring_after(Micros time) noexcept {
        is_set_ = true;
        if (timer_) {
            const itimerspec once{{}, {0, std::chrono::nanoseconds(time).count()}};
            timerfd_settime(descriptor(), 0, &once, nullptr);
        }
    }

    std::atomic<bool> is_set_;
    std::optional<FileDescriptor> timer_;
};

}  // namespace vrdma
