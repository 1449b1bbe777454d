// The whole transport, which knows nothing of Open MPI. This is its life, its peers and its
// progress. The BTL, the protocols and the report each use it through a face in faces.hpp.
//
// One lock covers it, and is never held across a callback that may call the transport. To the parts
// inside, another thread, be it the program's or the background one, thus looks like a nested call.
#pragma once

#include <cassert>
#include <deque>
#include <unordered_map>

#include "core/clock.hpp"
#include "core/lock.hpp"
#include "engine/background.hpp"
#include "engine/callbacks.hpp"
#include "engine/lanes.hpp"
#include "engine/protocol.hpp"
#include "engine/wait.hpp"
#include "rma/pipeline.hpp"

namespace vrdma {

class Transport final : Listener, Background::Work {
  public:
    /// Throws as Lanes does, or std::system_error.
    Transport(PeerId me, Settings settings, cuda_reg::Registry& registry, Counters& counters,
              TransportCallbacks& callbacks);

    [[nodiscard]] const Lanes& lanes() const noexcept { return lanes_; }
    /// As Lanes::find(). The caller holds the lock.
    Peer* find_peer(PeerId id) noexcept { return lanes_.find(id); }
    /// As Lanes::choose(). The first call starts the background thread, if the settings want one.
    Peer* add_peer(PeerId id, Bytes address);
    /// As Lanes::choose_tcp().
    Peer& add_peer(PeerId id, const Address& address, std::unique_ptr<tcp::Socket> socket) {
        const std::scoped_lock guard(lock_);
        return lanes_.choose_tcp(id, address, std::move(socket));
    }
    /// Stops the background thread for good. The caller may not hold the lock.
    void stop_background() noexcept;
    /// Has one of the program's threads call `tell`, which shows a message to the user. The caller
    /// holds the lock.
    void tell_user(std::function<void()> tell) noexcept;
    /// Waits until all that was sent to the peer will arrive even if this process exits.
    void flush(Peer& peer) noexcept;

    /// To be called before the program's side copies device memory to or from a fragment or a
    /// message. It waits until those are pinned.
    void expect_device_data(const void* address) noexcept;
    /// As Registry::locate().
    cuda_reg::GpuContext* locate(const void* address) noexcept;

    /// Returns how many things happened. It returns at once if another thread is making progress.
    int progress() noexcept;
    /// Does what must be done now and then, for a caller that seldom makes progress.
    void tick_now() noexcept;

    /// Returns once `done()`, which is called under the lock. The caller holds that exactly once.
    /// Before each round of progress, `look()` may poll for what is expected.
    template <typename Done, typename Look>
    void wait(Awaited awaited, Done done, Look look) noexcept {
        for (Wait wait(*this, awaited); !done();) {
            if (wait.is_drowsy() || (look(), !done())) {
                wait.go_on();
            }
        }
    }
    template <typename Done>
    void wait(Awaited awaited, Done done) noexcept {
        for (Wait wait(*this, awaited); !done();) {
            wait.go_on();
        }
    }

    [[nodiscard]] const Services& services() const noexcept { return services_; }
    Lock& lock() noexcept { return lock_; }

  private:
    friend class BtlFace;
    friend class ProtocolFace;
    friend class ReportFace;
    friend class Wait;
    friend class Waits;

    static constexpr unsigned polls_between_ticks = 16;

    struct Failure {
        Notice why;
        Peer* culprit;
    };

    void receive(Peer& from, Tag tag, Bytes message) noexcept override;
    bool is_writable(std::uint64_t address, std::size_t size) noexcept override {
        return memories_.is_writable(address, size);
    }
    void lose(Peer& peer, Notice why) noexcept override;
    void fail(Notice why) noexcept override;
    void warn(const Notice& notice) noexcept override;
    void log(const std::string& line) noexcept override;
    void fall_back(const std::string& reason) noexcept override;
    void trace(const Peer& peer, const std::string& step) noexcept override;

    Background::Turn take_turn() noexcept override;
    void listen(std::vector<int>& descriptors) noexcept override;
    [[nodiscard]] bool is_rank_waiting() const noexcept override { return waits_.are_under_way(); }

    /// Leaves a callback to the program's next progress call.
    void postpone(std::function<void()> call) noexcept;
    [[gnu::noinline]] int run_postponed() noexcept;
    void run_tellings() noexcept;

    template <typename Call>
    void unlocked(Call call) noexcept {
        assert(!services_.in_background);
        const Lock::Dropped dropped(lock_);
        call();
    }
    [[gnu::noinline]] void hold_message(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] void reject(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] int progress_waiting_work() noexcept;
    /// progress(), for a caller that holds the lock exactly once.
    [[gnu::always_inline]] int make_progress() noexcept {
        int count = has_postponed_ ? run_postponed() : 0;
        count += lanes_.progress();
        if (has_waiting_work()) {
            count += progress_waiting_work();
        }
        if (++polls_ % polls_between_ticks == 0) [[unlikely]] {
            tick();
        }
        count += run_completions();
        if (count > 0) {
            waits_.note_event();
        }
        return count;
    }
    /// Whether progress would find nothing to do. It can tell only in a job on one node.
    [[nodiscard, gnu::always_inline]] bool is_idle() noexcept {
        return settings_.remote_ranks() == 0 && !lanes_.uses_verbs() && lanes_.tcp() == nullptr &&
               !has_postponed_ && !has_waiting_work() && !has_completions() && lanes_.are_quiet() &&
               (self_ == nullptr || !self_->port.has_message()) && !bell_.has_news() &&
               lanes_.await_any(1, 0) == nullptr;
    }
    [[gnu::noinline]] void tick() noexcept;
    /// Whether something is under way whose end would not wake a thread that sleeps.
    [[nodiscard]] bool needs_polling() const noexcept;
    std::vector<Peer*> awaited_peers() noexcept;
    /// What the calling thread, which is in a wait, cannot go on without.
    [[nodiscard]] Blocker blocker() const noexcept;
    Memory& register_payload(Peer* peer, Payload& payload, Access access, bool direct) noexcept;
    void report_loss(Peer& peer) noexcept;
    [[gnu::always_inline]] int run_completions() noexcept {
        int count = 0;
        for (; !completions_.empty() && failures_.empty();
             ++count) {  // the usual case, with no further call
            Completion& completion = *completions_.pop();
            completion.notify(completion);
        }
        return has_completions() ? count + run_queued_completions() : count;
    }
    void probe_peers() noexcept;
    void end(Transfer& transfer) noexcept;
    void run_failures() noexcept;
    [[nodiscard]] bool has_waiting_work() const noexcept {
        return !outbox_.idle() || !pipeline_.idle() || !copier_.idle() || is_busy(matching_) ||
               is_busy(windows_);
    }
    [[nodiscard]] bool has_completions() const noexcept {
        return !completions_.empty() || !failures_.empty() || outbox_.has_sent() ||
               pipeline_.has_completed();
    }
    static bool is_busy(const Protocol* protocol) noexcept {
        return protocol != nullptr && protocol->busy;
    }
    template <typename Visit>
    void for_each_protocol(Visit visit) {
        for (Protocol* protocol : {matching_, windows_}) {
            if (protocol != nullptr) {
                visit(*protocol);
            }
        }
    }
    bool pass_on(Peer& from, Tag tag, Bytes message) noexcept;
    int run_queued_completions() noexcept;

    TransportCallbacks& callbacks_;
    Lock lock_;
    const Settings settings_;
    Alarm alarm_;
    Bell bell_;
    Arena arena_;
    Services services_;
    Waits waits_{services_, lock_};
    std::vector<std::function<void()>> tellings_;  // that the background thread has left
    Lanes lanes_;
    Copier copier_;
    MemoryTable memories_;
    Outbox outbox_;
    rma::Pipeline pipeline_;
    Peer* self_ = nullptr;
    Protocol* matching_ = nullptr;
    Protocol* windows_ = nullptr;
    DescribeSends* describe_sends_ = nullptr;
    Queue<Completion> completions_;
    std::deque<Failure> failures_;
    /// Why each peer that finalized is gone. The user is told only if a request needs that peer.
    std::unordered_map<const Peer*, Notice> unreported_;
    std::deque<std::function<void()>> postponed_;
    bool has_postponed_ = false;  // calls, or tellings
    std::size_t held_bytes_ = 0;  // of the messages among those
    std::uint64_t arrivals_ = 0;
    std::uint64_t chatter_ = 0;  // messages, sent or received, that are no sign of progress
    /// Whose message came last, unless a thread was polling for just that peer's.
    std::atomic<PeerId> speaker_ = Blocker::anyone;
    std::uint64_t protocol_steps_ = 0;  // those of the arrivals that are ours, and not eager
    unsigned polls_ = 0;

    std::unique_ptr<Account> account_;
    bool has_ticked_ = false;  // the ticker is due at once, when nothing has waited yet
    Ticker probe_ticker_{Millis(1000)};
    bool wants_background_ = settings_.background_progress;
    std::optional<Background> background_;
};

}  // namespace vrdma
