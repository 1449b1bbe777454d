// How a thread waits for the transport. Every blocking call comes here.
//
// It polls while that pays, gives way if another thread wants its core, and then sleeps. Of several
// threads, one sleeps on the Bell and the lanes. The others follow it: they sleep until it, or any
// other thread, has made something happen.
#pragma once

#include <utility>
#include <vector>

#include "core/bell.hpp"
#include "core/lock.hpp"
#include "engine/account.hpp"
#include "lanes/lane.hpp"

namespace vrdma {

class Transport;
class Wait;

/// What a wait is for.
enum class Awaited : std::uint8_t {
    transport,  // something that the transport wakes it for
    others,     // something of Open MPI's own, which must be polled
    departure,  // the transport, while Open MPI is closing and may not be called
    driver,     // a GPU, within a call that may make no progress
};

/// What all of a rank's waits share.
class Waits final : public Lock::Sleepers {
  public:
    Waits(const Services& services, Lock& lock) : services_(services) { lock.sleepers = this; }

    /// How often a thread may look at a ring before all else gets its turn.
    [[nodiscard]] unsigned looks() const noexcept { return is_core_wanted() ? 1 : most_looks; }
    /// Whether a thread is in a wait. It needs no lock.
    [[nodiscard]] bool are_under_way() const noexcept {
        return under_way_.load(std::memory_order_relaxed) > 0;
    }

    /// The caller holds the lock, and has made something happen.
    [[gnu::always_inline]] void note_event() noexcept {
        ++events_;
        if (count > 0) [[unlikely]] {
            wake();
        }
    }
    /// For a progress call that has found nothing, as in a loop of MPI_Test. The caller does not
    /// hold the lock.
    void note_idle_poll() noexcept {
        const unsigned polls =
            idle_polls_.load(std::memory_order_relaxed) + 1;  // threads may lose one
        idle_polls_.store(polls, std::memory_order_relaxed);
        if (polls % (is_core_wanted() ? 8 : 1024) == 0 && !are_under_way() &&
            !services_.settings.spin) [[unlikely]] {
            give_way(Clock::now());
        }
    }

    /// For a thread on a shared core that awaits a peer's message. Unless the transport has work to
    /// do, it gives way a few times, and returns whether the message has then come.
    bool give_way_to(Transport& transport, Peer& peer) noexcept;

    /// Forgets that the core was wanted, if no thread has taken it for a while. A rank that is
    /// never idle would otherwise not find that out, as it never gives way.
    void tick() noexcept;

    /// Whether this rank has told its neighbours that it is waiting, and will answer at once.
    [[nodiscard]] bool is_attending() const noexcept { return is_attending_; }

    /// It tells them only while it has one of these.
    int open_windows = 0;
    /// Null unless a report is asked for. It is set under the lock.
    Account* account = nullptr;

  private:
    friend class Wait;
    static constexpr unsigned most_looks = 2048;

    [[nodiscard]] bool is_core_wanted() const noexcept {
        return services_.is_core_wanted.load(std::memory_order_relaxed);
    }
    [[nodiscard]] bool has_switched_lately(Clock::time_point time) const noexcept;
    void attend(bool does) noexcept {
        if (std::exchange(is_attending_, does) != does && services_.attention != nullptr)
            [[unlikely]] {
            services_.attention->store(does, std::memory_order_relaxed);
        }
    }
    void wake() noexcept override;
    void wake_followers() noexcept;
    /// Lets any other thread have the core, and notes whether one did. `time` is the present.
    void give_way(Clock::time_point time) noexcept;
    /// The same for a yield that began at that `time`, and has just ended.
    void note_yield(Clock::time_point time) noexcept;

    const Services& services_;
    std::atomic<unsigned> idle_polls_ = 0;
    std::atomic<unsigned> vain_yields_ = 0;         // in a row
    std::atomic<Clock::time_point> last_switch_{};  // to another thread, when one gave way
    std::atomic<bool> expects_long_pause_ = false;  // as the last one was
    // Only the thread that holds the lock changes the members below.
    std::atomic<unsigned> under_way_ = 0;
    std::uint64_t events_ = 0;
    bool is_attending_ = false;

    const Wait* leader_ = nullptr;
    bool is_leader_asleep_ = false;
    std::vector<int> descriptors_;
    std::atomic<std::uint32_t> followers_word_ = 0;
};

/// One thread's wait. It holds the lock exactly once between the calls, which drop that for a
/// while.
class Wait {
  public:
    Wait(Transport& transport, Awaited awaited) noexcept;
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// To be called when the caller has just seen that the wait is not over. It has held the lock
    /// since, so no wake-up can be lost.
    void go_on() noexcept;
    /// Whether the next of those calls may sleep.
    [[nodiscard]] bool is_drowsy() const noexcept { return is_drowsy_; }

  private:
    /// Makes progress once, or sleeps.
    void take_round() noexcept;
    /// Lets Open MPI make progress. That may give way too, which shows whether the core is wanted.
    void call_others() noexcept;
    void end_pause() noexcept;
    const Blocker& find_blocker() noexcept;
    void start_timing() noexcept;
    /// Gives way if that is due, and decides whether to sleep next.
    void rest(bool may_yield) noexcept;
    /// Returns false if there was more to do.
    bool sleep() noexcept;
    [[nodiscard]] Nanos longest_sleep() const noexcept;

    Transport& transport_;
    Waits& waits_;
    const Awaited awaited_;
    std::uint64_t events_;  // when last seen
    unsigned calls_ = 0;
    unsigned since_others_ = 0;  // rounds since call_others()
    unsigned rounds_ = 0;        // since the last event or sleep
    bool is_drowsy_ = false;
    bool has_slept_ = false;
    // A pause is the time since the last event.
    Clock::time_point pause_began_{};
    Clock::time_point next_yield_{};
    Nanos paused_{};
    // These are for the account.
    const Account::Part part_;
    bool is_timed_ = false;
    std::uint64_t booked_events_ = 0;  // at the end of the last round
    Blocker blocker_;
};

}  // namespace vrdma
