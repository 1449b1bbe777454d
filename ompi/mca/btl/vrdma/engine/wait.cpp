#include "engine/wait.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <thread>

#include "engine/transport.hpp"

namespace vrdma {
namespace {

using namespace std::chrono_literals;

// Waking takes up to 50 µs, which is under 2% of a pause that is longer than this.
constexpr Nanos longest_spin = 3ms;
// Where the core is wanted, or the last pause was long, a thread sleeps after this.
constexpr Nanos shortest_spin = 80us;
constexpr Nanos long_pause = 4 * longest_spin;
// A core counts as shared for this long after another thread has taken it.
constexpr Nanos shared_for = 20ms;
// On a core of its own, a thread gives way only this often, to find out whether that still holds.
constexpr Nanos time_between_yields = 5us;
constexpr unsigned most_vain_yields = 32;
// Among ranks that take turns on the cores, a peer has nearly always answered after so many.
constexpr unsigned turns_before_wait = 4;
// Those turns are short, and to time each would lengthen it.
constexpr unsigned yields_between_timings = 8;
// No other thread can have run during a yield that is quicker than this.
constexpr Nanos shortest_switch = 700ns;
// A core is wanted once two yields that are at most this far apart have both let another thread
// run.
constexpr Nanos time_between_switches = 200us;

// Open MPI serves its sockets and timers in one progress call of eight, and the transport ticks in
// one of sixteen. Both must happen before each sleep.
constexpr unsigned rounds_between_others = 2;
constexpr unsigned rounds_before_sleep = 16;
// A round in which something has happened may have ended the wait, and so seldom calls Open MPI.
constexpr unsigned busy_rounds_between_others = 8;

// What cannot wake a thread is polled in steps of this share of the pause so far.
constexpr int steps_in_a_pause = 64;
constexpr Nanos shortest_step = 20us;
constexpr Nanos longest_step = 250ms;
// The observer of a report samples this often.
constexpr Nanos step_of_reports = 20ms;
// Over verbs every receive comes to a wait, and to time each would add a tenth to the latency. So a
// wait is timed only once it has lasted so long, or for so many rounds.
constexpr Nanos longest_untimed = 3us;
constexpr unsigned most_untimed_rounds = 64;

}  // namespace

void Waits::wake_followers() noexcept {
    if (count > (is_leader_asleep_ ? 1 : 0)) {
        ++followers_word_;
        wake_all_on(followers_word_);
    }
}

void Waits::wake() noexcept {
    if (is_leader_asleep_) {
        services_.bell.ring();
    }
    wake_followers();
}

void Waits::give_way(Clock::time_point time) noexcept {
    sched_yield();
    note_yield(time);
}

/// A yield that was slow may only have been interrupted. The kernel's count of switches tells. Once
/// the core is known to be wanted, that call is seldom worth its time. One switch alone proves
/// nothing: it may be an old one, or the kernel's own work, which has ended by the next yield.
void Waits::note_yield(Clock::time_point time) noexcept {
    thread_local long switches = 0;
    thread_local unsigned unchecked = 0;
    thread_local Clock::time_point last_return;  // from a yield that may have switched
    const Clock::time_point after = Clock::now();
    const auto has_switched = [] {
        rusage usage{};
        return getrusage(RUSAGE_THREAD, &usage) == 0 &&
               std::exchange(switches, usage.ru_nivcsw) != usage.ru_nivcsw;
    };
    if (after - time <= shortest_switch) {
        if (is_core_wanted() && ++vain_yields_ >= most_vain_yields) {
            services_.is_core_wanted = false;
        }
    } else if ((!is_core_wanted() || ++unchecked % 16 == 0) && !has_switched()) {
        services_.is_core_wanted.store(false, std::memory_order_relaxed);
    } else if (time - std::exchange(last_return, after) < time_between_switches ||
               has_switched_lately(time)) {
        last_switch_.store(after, std::memory_order_relaxed);
        vain_yields_.store(0, std::memory_order_relaxed);
        services_.is_core_wanted.store(true, std::memory_order_relaxed);
    }
}

bool Waits::give_way_to(Transport& transport, Peer& peer) noexcept {
    // Only a Wait can tell the account whom the time has gone to.
    if (account != nullptr || !transport.lock_.is_biased() || transport.has_waiting_work() ||
        transport.has_completions() || !transport.lanes_.are_quiet()) {
        return false;
    }
    thread_local unsigned yields = 0;
    for (unsigned turns = 0; turns < turns_before_wait && !peer.port.has_message(); ++turns) {
        if (++yields % yields_between_timings == 0) {
            give_way(Clock::now());
        } else {
            sched_yield();
        }
    }
    return peer.port.has_message();
}

bool Waits::has_switched_lately(Clock::time_point time) const noexcept {
    return time - last_switch_.load(std::memory_order_relaxed) < shared_for;
}

void Waits::tick() noexcept {
    if (is_core_wanted() && !has_switched_lately(Clock::now())) {
        services_.is_core_wanted = false;
    }
}

Wait::Wait(Transport& transport, Awaited awaited) noexcept
    : transport_(transport),
      waits_(transport.waits_),
      awaited_(awaited),
      events_(waits_.events_),
      part_(waits_.account != nullptr ? waits_.account->begin_wait() : Account::Part::none) {
    assert(transport.lock_.depth() == 1);
    if (part_ != Account::Part::none &&
        !(transport.lanes_.has_verbs() && waits_.account->may_put_off_timing())) [[unlikely]] {
        start_timing();
    }
    waits_.under_way_.store(
        waits_.under_way_.load(std::memory_order_relaxed) + (awaited != Awaited::driver ? 1 : 0),
        std::memory_order_relaxed);
}

Wait::~Wait() {
    waits_.under_way_.store(
        waits_.under_way_.load(std::memory_order_relaxed) - (awaited_ != Awaited::driver ? 1 : 0),
        std::memory_order_relaxed);
    end_pause();
    waits_.attend(false);
    if (part_ != Account::Part::none) [[unlikely]] {
        waits_.account->end_wait(part_, is_timed_ ? &blocker_ : nullptr);
    }
    if (waits_.leader_ == this) {
        waits_.leader_ = nullptr;
        waits_.wake_followers();  // of which one takes over
    }
    if (has_slept_) {
        transport_.alarm_.put_off();
    }
}

void Wait::end_pause() noexcept {
    if (paused_ > Nanos::zero()) {
        waits_.expects_long_pause_.store(paused_ > long_pause, std::memory_order_relaxed);
    }
    pause_began_ = {};
    paused_ = {};
    rounds_ = 0;
    is_drowsy_ = false;
}

const Blocker& Wait::find_blocker() noexcept {
    return blocker_ =
               awaited_ == Awaited::driver ? Blocker{.is_transfer = true} : transport_.blocker();
}

void Wait::start_timing() noexcept {
    is_timed_ = true;
    booked_events_ = waits_.events_;
    waits_.account->time_wait(find_blocker());
}

/// A round in which something has happened has gone to moving data, and any other to waiting.
void Wait::go_on() noexcept {
    if (!is_timed_) [[likely]] {
        take_round();
        if (part_ != Account::Part::none &&
            (paused_ >= longest_untimed || calls_ >= most_untimed_rounds)) [[unlikely]] {
            start_timing();
        }
        return;
    }
    find_blocker();
    take_round();
    std::exchange(booked_events_, waits_.events_) == waits_.events_
        ? waits_.account->note_waiting(blocker_)
        : waits_.account->note_moving(blocker_);
}

void Wait::take_round() noexcept {
    waits_.attend(waits_.open_windows > 0 && awaited_ == Awaited::transport && !is_drowsy_ &&
                  !waits_.is_core_wanted() && transport_.lock_.is_biased());
    if (is_drowsy_ && events_ == waits_.events_ && sleep()) {
        has_slept_ = true;
        is_drowsy_ = false;
        rounds_ = 0;
        paused_ = Clock::now() - pause_began_;
        return;
    }
    if (awaited_ != Awaited::driver) {
        transport_.make_progress();
    }
    const bool is_idle = std::exchange(events_, waits_.events_) == waits_.events_;
    if (!is_idle) {
        end_pause();
    }
    const bool is_alone = transport_.lock_.is_biased();
    const bool polls_others =
        awaited_ == Awaited::others ||
        (awaited_ == Awaited::departure && transport_.callbacks_.others_need_polling());
    ++calls_;
    const bool calls_others =
        ++since_others_ >= (is_idle ? rounds_between_others : busy_rounds_between_others) &&
        (polls_others || awaited_ == Awaited::transport);
    const Lock::Dropped dropped(transport_.lock_, true);
    if (calls_others) {
        call_others();
    }
    for (int pauses = is_alone ? 0 : 8; pauses > 0; --pauses) {  // for others to take the lock
        pause_briefly();
    }
    if (is_idle) {
        rest(!calls_others);
    }
}

void Wait::call_others() noexcept {
    since_others_ = 0;
    TransportCallbacks& callbacks = transport_.callbacks_;
    if (!callbacks.yields_when_idle() || waits_.services_.settings.spin) {
        callbacks.progress_others();
        return;
    }
    const Clock::time_point time = Clock::now();
    callbacks.progress_others();
    waits_.note_yield(time);
}

/// Open MPI's progress may have ended the wait, or have yielded itself. So the round that calls it
/// is not one that `may_yield`.
void Wait::rest(bool may_yield) noexcept {
    if (waits_.services_.settings.spin) {
        return;
    }
    const Clock::time_point time = Clock::now();
    if (pause_began_ == Clock::time_point{}) {
        pause_began_ = time;
        next_yield_ = time + time_between_yields;
    }
    paused_ = time - pause_began_;
    const bool is_shared = waits_.has_switched_lately(time);
    is_drowsy_ = ++rounds_ >= rounds_before_sleep &&
                 paused_ > (is_shared || waits_.expects_long_pause_.load(std::memory_order_relaxed)
                                ? shortest_spin
                                : longest_spin);
    // A thread that is about to sleep, or to sleep again, would lose the core for longer by
    // yielding.
    const bool is_settling = is_drowsy_ || (has_slept_ && paused_ > shortest_spin);
    if (may_yield && !is_settling &&
        (time >= next_yield_ || waits_.is_core_wanted() ||
         transport_.callbacks_.yields_when_idle())) {
        waits_.give_way(time);
        next_yield_ = time + std::max(time_between_yields, paused_ / 8);
    }
}

Nanos Wait::longest_sleep() const noexcept {
    const Settings& settings = waits_.services_.settings;
    Nanos longest =
        settings.safety_timeout ? std::clamp<Nanos>(paused_, 2ms, *settings.safety_timeout) : 24h;
    if (awaited_ == Awaited::others || awaited_ == Awaited::driver || transport_.needs_polling()) {
        longest = std::clamp(paused_ / steps_in_a_pause, shortest_step, longest_step);
    }
    return settings.reports() ? std::min(longest, step_of_reports) : longest;
}

bool Wait::sleep() noexcept {
    const Nanos longest = longest_sleep();
    if (awaited_ == Awaited::driver) {
        const Lock::Dropped dropped(transport_.lock_, true);
        std::this_thread::sleep_for(longest);
        return true;
    }
    waits_.leader_ = waits_.leader_ != nullptr ? waits_.leader_ : this;
    const bool leads = waits_.leader_ == this;
    Bell& bell = transport_.bell_;
    if (leads) {
        waits_.descriptors_.clear();
        if (!transport_.lanes_.listen(waits_.descriptors_)) {
            return false;
        }
        bell.prepare(waits_.descriptors_);
        transport_.make_progress();  // for what came before that
        if (events_ != waits_.events_) {
            bell.sleep(waits_.descriptors_, {});
            return true;
        }
        waits_.is_leader_asleep_ = true;
    }
    if (longest >= Alarm::longest_delay / 4) {
        transport_.alarm_.put_off(std::chrono::ceil<Millis>(std::min(longest, longest_step)));
    }
    ++waits_.count;
    {
        const std::uint32_t word = waits_.followers_word_;
        const Lock::Dropped dropped(transport_.lock_, true);
        leads ? bell.sleep(waits_.descriptors_, longest)
              : sleep_on(waits_.followers_word_, word, longest);
    }
    --waits_.count;
    if (is_timed_) {  // whatever other threads have made happen meanwhile
        waits_.account->note_waiting(blocker_);
    }
    waits_.is_leader_asleep_ = waits_.is_leader_asleep_ && !leads;
    return true;
}

}  // namespace vrdma
