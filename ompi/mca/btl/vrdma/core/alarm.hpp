// How the transport tells its background thread that there may be work, at the cost of one load.
//
// To wake a thread takes microseconds, and most of what a program starts is finished by its own
// MPI_Wait. So a call only sets a timer, unless that is running already. A rank that stays in MPI
// keeps putting that timer off, so the thread wakes soon after the rank has left, and seldom
// before.
#pragma once

#include <sys/timerfd.h>

#include <atomic>
#include <chrono>
#include <optional>

#include "core/clock.hpp"
#include "core/thread.hpp"

namespace vrdma {

/// Any thread may make any call.
class Alarm {
  public:
    using Micros = std::chrono::microseconds;
    /// The time from a nonblocking call to the thread's look lies between these two.
    static constexpr Micros shortest_delay{100};
    static constexpr Micros longest_delay{16'000};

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
    /// The same with that delay, which a later set() may cut short.
    void set(Micros time) noexcept {
        if (!is_set_) {
            ring_after(time);
        }
    }
    void ring() noexcept { ring_after(Micros(1)); }
    [[gnu::noinline]] void ring_after(Micros time) noexcept {
        if (!timer_) {
            return;
        }
        is_set_ =
            time <= delay.load(std::memory_order_relaxed);  // or else set() is to bring it forward
        const Millis time_now = now();
        set_at_ = time_now;
        // The thread learns that it could help only by looking, so it does look now and then.
        constexpr Millis longest_time_without_look{300};
        may_be_put_off_until_ =
            time >= longest_delay ? time_now + longest_time_without_look : Millis{};
        start_timer(time);
    }

    /// The rank is in MPI, and will stay there for at least so long.
    void put_off(Millis time = {}) noexcept {
        const Millis until = may_be_put_off_until_.load(std::memory_order_relaxed);
        if (until == Millis{}) {
            return;
        }
        const Millis time_now = now();
        const Millis age = time_now - set_at_.load(std::memory_order_relaxed);
        // One that was put off for a sleep comes forward again if that has ended early.
        if (time > Millis{} || age < Millis{} || (age >= longest_delay / 4 && time_now < until)) {
            set_at_ = time_now + time;
            may_be_put_off_until_ = time > Millis{} ? std::max(until, time_now + 2 * time) : until;
            start_timer(longest_delay + time);
        }
    }

    /// This descriptor is readable from when the alarm rings until stop().
    [[nodiscard]] int descriptor() const noexcept { return timer_->number; }
    void stop() noexcept {
        std::uint64_t rings = 0;
        if (read(descriptor(), &rings, sizeof rings) > 0) {
            may_be_put_off_until_ = Millis{};
            is_set_ = false;
        }
    }

    std::atomic<Micros> delay{shortest_delay};

  private:
    void start_timer(Micros time) const noexcept {
        const itimerspec once{{}, timespec_of(time)};
        timerfd_settime(descriptor(), 0, &once, nullptr);
    }

    std::atomic<bool> is_set_;
    std::atomic<Millis> set_at_{};
    std::atomic<Millis> may_be_put_off_until_{};
    std::optional<FileDescriptor> timer_;
};

}  // namespace vrdma
