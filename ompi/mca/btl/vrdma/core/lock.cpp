#include "core/lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>
#include <thread>
#include <utility>

namespace vrdma {
namespace {

// To end a bias takes microseconds. Each time that the program's threads do so, the next one needs
// a longer streak, so threads that take turns soon keep to the plain lock.
constexpr unsigned streak_growth = 16;
constexpr unsigned longest_streak = 1U << 20U;

bool membarrier(int command) {
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

}  // namespace

bool Lock::can_be_biased() noexcept {
    static const bool can = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    return can;
}

bool Lock::take(bool insists, bool is_guest) noexcept {
    const void* found = holder_.load(std::memory_order_relaxed);
    if (found != nullptr || (!insists && is_held()) ||
        !holder_.compare_exchange_strong(found, this_thread(), std::memory_order_acquire)) {
        return false;
    }
    if (bias_.load(std::memory_order_relaxed) != nullptr) {
        bias_.store(nullptr, std::memory_order_relaxed);
        while (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {  // the kernel is out of memory
            std::this_thread::yield();
        }
        if (!is_guest) {
            streak_needed_ = std::min(streak_needed_ * streak_growth, longest_streak);
            streak_ = 0;
        }
    }
    if (is_taken(favoured_.load(std::memory_order_relaxed)->mark.load(std::memory_order_acquire))) {
        holder_.store(nullptr, std::memory_order_release);
        return false;
    }
    depth_ = 1;
    return true;
}

bool Lock::try_lock_as_guest() noexcept {
    if (!take(false, true)) {
        return false;
    }
    has_guest_.store(1, std::memory_order_relaxed);
    return true;
}

bool Lock::try_lock_plainly(bool insists) noexcept {
    if (holder_.load(std::memory_order_relaxed) == this_thread()) {
        ++depth_;
        return true;
    }
    plain_uses_.store(plain_uses_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (has_guest_.load(std::memory_order_relaxed) != 0) {
        has_guest_.wait(1);
    }
    return take(insists, false);
}

void Lock::lock_plainly() noexcept {
    while (!try_lock_plainly(true)) {
        std::this_thread::yield();
    }
}

void Lock::unlock_plainly() noexcept {
    assert(holder_.load() == this_thread() && depth_ > 0);
    if (--depth_ > 0) {
        return;
    }
    if (has_guest_.load(std::memory_order_relaxed) != 0) {
        has_guest_ = 0;
        holder_.store(nullptr, std::memory_order_release);
        has_guest_.notify_all();
        return;
    }
    streak_ = std::exchange(last_holder_, this_thread()) == this_thread() ? streak_ + 1 : 1;
    if (streak_ >= streak_needed_) {
        take_bias();
    }
    holder_.store(nullptr, std::memory_order_release);
}

void Lock::take_bias() noexcept {
    auto* const seat = std::ranges::find_if(
        seats_, [](const Seat& each) { return is_mine(each) || each.thread == nullptr; });
    if (seat == seats_.end() || !can_be_biased()) {
        streak_needed_ = longest_streak;
        streak_ = 0;
        return;
    }
    seat->thread = this_thread();
    favoured_ = seat;
    bias_ = seat;
}

}  // namespace vrdma
