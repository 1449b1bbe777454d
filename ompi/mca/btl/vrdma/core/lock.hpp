// A mutex that costs two plain stores for as long as only one thread takes it. Its holder may take
// it again.
//
// It is biased to that thread, which marks its own seat as taken and then looks whether the bias
// still stands. Another thread ends the bias, and has the kernel run a memory barrier on all cores.
// After that, either it sees the mark, or the favoured thread sees that the bias has gone. Without
// a bias this is a plain mutex. A thread that then has it to itself for long
// enough gets the bias.
#pragma once

#include <array>
#include <atomic>
#include <cassert>
#include <cstdint>
#include <mutex>

namespace vrdma {

class Lock {
    /// One thread's state for the biased lock. A seat is never reused for another thread, because
    /// its owner may be about to write to it.
    struct Seat {
        std::atomic<const void*> thread = nullptr;
        /// The low bits say how many times the thread holds the lock by its bias. The high bits
        /// count its tries.
        std::atomic<std::uint64_t> mark = 0;
    };

  public:
    /// Threads that sleep until something happens under the lock.
    class Sleepers {
      public:
        virtual void wake() noexcept = 0;
        unsigned count = 0;  // under the lock

      protected:
        ~Sleepers() = default;
    };

    /// Holds the lock if the calling thread has the bias, and is false otherwise.
    class Biased {
      public:
        [[gnu::always_inline]] explicit Biased(Lock& lock) noexcept
            : seat_(lock.own_seat()), holds_(lock.enter(seat_, mark_)) {}
        Biased(const Biased&) = delete;
        Biased& operator=(const Biased&) = delete;
        [[gnu::always_inline]] ~Biased() {
            if (holds_) [[likely]] {
                seat_->mark.store(mark_ - 1, std::memory_order_release);
            }
        }
        explicit operator bool() const noexcept { return holds_; }

      private:
        Seat* const seat_;
        std::uint64_t mark_ = 0;
        const bool holds_;
    };

    /// Holds the lock for a few steps that never drop it. That is cheaper than a std::scoped_lock.
    class Held {
      public:
        [[gnu::always_inline]] explicit Held(Lock& lock) noexcept : lock_(lock), biased_(lock) {
            if (!biased_) [[unlikely]] {
                lock_.lock();
            }
        }
        Held(const Held&) = delete;
        Held& operator=(const Held&) = delete;
        [[gnu::always_inline]] ~Held() {
            if (!biased_) [[unlikely]] {
                lock_.unlock();
            }
        }

      private:
        Lock& lock_;
        const Lock::Biased biased_;
    };

    /// While this lives, the calling thread gives up a lock that it holds exactly once.
    class Dropped {
      public:
        /// A thread that is `idle` will have changed nothing by the end, and so wakes no sleeper.
        explicit Dropped(Lock& lock, bool idle = false) noexcept : lock_(lock), idle_(idle) {
            assert(lock.depth() == 1);
            lock_.unlock();
        }
        Dropped(const Dropped&) = delete;
        Dropped& operator=(const Dropped&) = delete;
        ~Dropped() { lock_.lock(idle_); }

      private:
        Lock& lock_;
        const bool idle_;
    };

    /// Whether the kernel has the barrier that a bias needs.
    static bool can_be_biased() noexcept;
    /// Registers for that barrier, which takes milliseconds. Without this, the first thread to end
    /// a bias does so, while the others wait for the lock.
    static void prepare_to_end_bias() noexcept;

    /// Wakes the sleepers, unless the caller is `idle`. No other thread has the bias while there
    /// are any, so whatever may end their wait passes here, or through try_lock().
    [[gnu::always_inline]] void lock(bool idle = false) noexcept {
        if (!enter()) [[unlikely]] {
            lock_plainly(idle);
        }
    }
    /// If the background thread has the lock, this waits for it, because that thread may need our
    /// core in order to leave. A caller that then changes something must wake the sleepers.
    [[gnu::always_inline]] bool try_lock() noexcept { return enter() || try_lock_plainly(); }

    [[gnu::always_inline]] void unlock() noexcept {
        Seat* seat = own_seat();
        const std::uint64_t mark = seat != nullptr ? seat->mark.load(std::memory_order_relaxed) : 0;
        if (seat != nullptr && is_taken(mark)) [[likely]] {
            seat->mark.store(mark - 1, std::memory_order_release);
        } else {
            unlock_plainly();
        }
    }

    /// Locks for a guest, which is a thread that is not the program's. A guest never gets the bias,
    /// and is not counted in uses().
    bool try_lock_as_guest() noexcept;
    /// Changes whenever one of the program's threads takes the lock, or wants to.
    [[nodiscard]] std::uint64_t uses() const noexcept {
        return favoured_.load()->mark.load() + plain_uses_.load();
    }
    [[nodiscard]] bool is_held() const noexcept {
        return is_taken(favoured_.load()->mark.load()) || holder_.load() != nullptr;
    }

    /// How many times the calling thread holds it. This is for assertions.
    [[nodiscard]] unsigned depth() const noexcept {
        const Seat& seat = *favoured_.load();
        return (is_mine(seat) ? seat.mark.load() % one_try : 0) +
               (holder_.load() == this_thread() ? depth_ : 0);
    }
    /// Whether one thread has it to itself.
    [[nodiscard]] bool is_biased() const noexcept {
        return bias_.load(std::memory_order_relaxed) != nullptr;
    }

    Sleepers* sleepers = nullptr;

  private:
    static constexpr std::uint64_t one_try = 1U << 16U;

    static const void* this_thread() noexcept { return __builtin_thread_pointer(); }
    static bool is_mine(const Seat& seat) noexcept {
        return seat.thread.load(std::memory_order_relaxed) == this_thread();
    }
    static bool is_taken(std::uint64_t mark) noexcept { return mark % one_try != 0; }

    /// The calling thread's seat, or null if it cannot have the bias. Most programs use only the
    /// first seat, and to look there needs no wait for another load.
    [[gnu::always_inline]] Seat* own_seat() noexcept {
        if (is_mine(seats_.front())) [[likely]] {
            return seats_.data();
        }
        Seat* seat = favoured_.load(std::memory_order_relaxed);
        return is_mine(*seat) ? seat : nullptr;
    }
    /// Whether the calling thread now holds the lock by its bias. If so, `mark` is what it has set.
    [[gnu::always_inline]] bool enter(Seat* seat, std::uint64_t& mark) noexcept {
        if (seat == nullptr) [[unlikely]] {
            return false;
        }
        mark = seat->mark.load(std::memory_order_relaxed) + one_try + 1;
        seat->mark.store(mark, std::memory_order_release);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (bias_.load(std::memory_order_relaxed) == seat || is_taken(mark - 1)) [[likely]] {
            return true;
        }
        seat->mark.store(mark - 1, std::memory_order_release);
        return false;
    }
    [[gnu::always_inline]] bool enter() noexcept {
        std::uint64_t mark = 0;
        return enter(own_seat(), mark);
    }

    void lock_plainly(bool idle) noexcept;
    bool try_lock_plainly() noexcept;
    /// Counts a use, and returns whether the calling thread held the mutex already.
    bool reenter() noexcept;
    /// For a thread that has just got the mutex. Ends the bias, and returns true once the thread
    /// that had it has left. Unless it `insists`, it gives up the mutex rather than wait for that.
    bool take(bool insists, bool is_guest) noexcept;
    void unlock_plainly() noexcept;
    void take_bias() noexcept;

    std::array<Seat, 8> seats_{};
    std::atomic<Seat*> favoured_ = seats_.data();  // the last to have had the bias
    std::atomic<Seat*> bias_ = nullptr;            // that one, or null

    std::mutex mutex_;
    std::atomic<const void*> holder_ = nullptr;  // of that
    std::atomic<std::uint64_t> plain_uses_ = 0;
    std::atomic<bool> has_guest_ = false;
    // Only the thread that holds the lock uses the members below.
    unsigned depth_ = 0;
    const void* last_holder_ = nullptr;
    unsigned streak_ = 0;  // of its uses
    unsigned streak_needed_ = 1;
};

}  // namespace vrdma
