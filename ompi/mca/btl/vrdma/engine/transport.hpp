// The whole transport behind one interface that knows nothing of Open MPI.
//
// One lock covers it, and is never held across a callback that may call the transport. To the parts
// inside, another thread, be it the program's or the background one, thus looks like a nested call.
#pragma once

#include <deque>
#include <unordered_map>

#include "core/clock.hpp"
#include "core/lock.hpp"
#include "engine/background.hpp"
#include "engine/callbacks.hpp"
#include "engine/lanes.hpp"
#include "engine/protocol.hpp"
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

    /// Has `fill(std::byte*)` write a message straight into the lane, unless it would have to wait.
    template <typename Fill>
    bool send_now(Peer& peer, Tag tag, std::size_t size, Fill fill) noexcept {
        const std::scoped_lock guard(lock_);
        return Outbox::send_now(peer, tag, size, fill);
    }
    /// As Outbox::send_short(). False while several threads use the transport.
    bool send_short(Peer& peer, Tag tag, Bytes head, Bytes body) noexcept {
        const Lock::Biased guard(lock_);
        return guard &&
               Outbox::send_short(peer, tag, head.size() + body.size(), [&](std::byte* room) {
                   copy_short(room, head);
                   copy_short(room + head.size(), body);
               });
    }
    /// Gives the fragment `size` bytes of room, until release_buffer().
    void allocate_buffer(Fragment& fragment, std::size_t size) noexcept;
    void release_buffer(Fragment& fragment) noexcept;
    /// True if the fragment has been sent. Otherwise it is queued, and TransportCallbacks::sent()
    /// follows.
    bool send(Fragment& fragment) noexcept;
    /// To be called before the program's side copies device memory to or from a fragment or a
    /// message. It waits, without the lock, until those are pinned.
    void expect_device_data(const void* address) noexcept;
    /// As Registry::locate().
    cuda_reg::GpuContext* locate(const void* address) noexcept;

    /// Never fails. A null `peer` stands for any.
    Memory& register_memory(Peer* peer, void* base, std::size_t size, Access access) noexcept;
    void deregister_memory(Memory& memory) noexcept;
    /// Never refuses. TransportCallbacks::transferred() follows, perhaps before this returns.
    void start(Transfer& transfer) noexcept;

    /// Returns how many things happened.
    int progress() noexcept;
    /// Tells the program of all that the background thread has ended.
    void catch_up() noexcept {
        const std::scoped_lock guard(lock_);
        run_completions();
    }
    /// One round of a wait that Open MPI knows nothing of. The caller does not hold the lock.
    void wait_a_round() noexcept {
        if (progress() == 0) {
            callbacks_.idle();
        }
    }
    /// Sends the messages that were held back to share a packet. Call this before the program
    /// waits.
    void end_bursts() noexcept {
        if (services_.is_in_burst.load(std::memory_order_relaxed)) [[unlikely]] {
            const std::scoped_lock guard(lock_);
            lanes_.end_bursts();
        }
    }

    /// Changes whenever a message or a transfer has come or gone.
    std::uint64_t activity() noexcept;
    void visit_pending(const VisitPending& visit);
    /// Each peer that this rank is waiting for, once.
    std::vector<Peer*> awaited_peers() noexcept;

    /// The matching layer, and the engine of windows. Each must live until it is replaced by null.
    void attach(Protocol* protocol) noexcept;
    void attach_windows(Protocol* protocol) noexcept;
    [[nodiscard]] const Services& services() const noexcept { return services_; }
    Lock& lock() noexcept { return lock_; }

    // The functions below are for a Protocol, which must hold the lock.

    Outbox& outbox() noexcept { return outbox_; }
    Copier& copier() noexcept { return copier_; }
    rma::Pipeline& pipeline() noexcept { return pipeline_; }
    /// The Memory takes over the payload's event. It is pinned only if it is for `direct` copies.
    Memory& register_payload(Peer* peer, Payload& payload, Access access, bool direct) noexcept;
    /// Registers memory for all kinds of access: by peers on the verbs lane if `for_verbs`, and
    /// otherwise by those of this node.
    Memory& expose(Payload payload, bool for_verbs) noexcept;
    void complete(Completion& completion) noexcept { completions_.push(completion); }
    /// A request has failed because this peer is lost. Tells the user why, unless that has been
    /// done.
    void report_loss(Peer& peer) noexcept;
    /// Runs pending callbacks. The caller must hold the lock exactly once.
    int run_completions() noexcept { return has_completions() ? run_queued_completions() : 0; }

  private:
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
    /// Leaves a callback to the program's next progress call.
    void postpone(std::function<void()> call) noexcept;
    [[gnu::noinline]] int run_postponed() noexcept;
    void run_tellings() noexcept;

    template <typename Call>
    void unlocked(Call call) noexcept {
        const Lock::Dropped dropped(lock_);
        call();
    }
    [[gnu::noinline]] void hold_message(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] void reject(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] int progress_waiting_work() noexcept;
    [[gnu::noinline]] void watch() noexcept;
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
    Arena arena_;
    Services services_;
    std::vector<std::function<void()>> tellings_;  // that the background thread has left
    Lanes lanes_;
    Copier copier_;
    MemoryTable memories_;
    Outbox outbox_;
    rma::Pipeline pipeline_;
    Protocol* matching_ = nullptr;
    Protocol* windows_ = nullptr;
    Queue<Completion> completions_;
    std::deque<Failure> failures_;
    /// Why each peer that finalized is gone. The user is told only if a request needs that peer.
    std::unordered_map<const Peer*, Notice> unreported_;
    std::deque<std::function<void()>> postponed_;
    bool has_postponed_ = false;  // calls, or tellings
    std::size_t held_bytes_ = 0;  // of the messages among those
    std::uint64_t arrivals_ = 0;
    std::uint64_t protocol_steps_ = 0;  // those of the arrivals that are ours, and not eager
    unsigned polls_ = 0;
    bool has_watched_ = false;  // the ticker is due at once, when nothing has waited yet
    Ticker probe_ticker_{Millis(1000)};
    bool wants_background_ = settings_.background_progress;
    std::optional<Background> background_;
};

}  // namespace vrdma
