// The whole transport behind one interface that knows nothing of Open MPI.
//
// One lock covers it, taken only in programs that use threads and never held across a call to the
// Host that may call back. To the parts inside, another thread thus looks like a nested call.
#pragma once

#include <deque>
#include <unordered_map>

#include "core/clock.hpp"
#include "core/lock.hpp"
#include "engine/callbacks.hpp"
#include "engine/lanes.hpp"
#include "engine/protocol.hpp"
#include "rma/pipeline.hpp"

namespace vrdma {

class Transport final : Listener {
  public:
    /// `threaded` may turn true later, while no call is under way. Throws as Lanes does.
    Transport(PeerId me, Settings settings, cuda_reg::Registry& registry, Counters& counters,
              TransportCallbacks& callbacks, const bool& threaded);

    [[nodiscard]] const Lanes& lanes() const noexcept { return lanes_; }
    /// As Lanes::choose().
    Peer* add_peer(PeerId id, Bytes address);
    /// Waits until all that was sent to the peer will arrive even if this process exits.
    void flush(Peer& peer) noexcept;

    /// Has `fill(std::byte*)` write a message straight into the lane, unless it would have to wait.
    template <typename Fill>
    bool send_now(Peer& peer, Tag tag, std::size_t size, Fill fill) noexcept {
        const std::scoped_lock guard(lock_);
        return Outbox::send_now(peer, tag, size, fill);
    }
    /// As Outbox::send_short(). False in programs that use threads.
    bool send_short(Peer& peer, Tag tag, Bytes head, Bytes body) const noexcept {
        return !lock_.is_needed() &&
               Outbox::send_short(peer, tag, head.size() + body.size(), [&](std::byte* room) {
                   copy_short(room, head);
                   copy_short(room + head.size(), body);
               });
    }
    /// Gives the fragment `size` bytes of room, until release_buffer().
    void allocate_buffer(Fragment& fragment, std::size_t size) noexcept;
    void release_buffer(Fragment& fragment) noexcept;
    /// True if it has gone. Otherwise TransportCallbacks::sent() follows.
    bool send(Fragment& fragment) noexcept;
    /// To be called before device memory is copied into the room that the calls above give.
    void expect_device_data(const void* address) noexcept;
    /// As Registry::locate().
    cuda_reg::GpuContext* locate(const void* address) noexcept;

    /// Never fails. A null `peer` stands for any.
    Memory& register_memory(Peer* peer, void* base, std::size_t size, Access access,
                            const BufferFacts* facts = nullptr) noexcept;
    void deregister_memory(Memory& memory) noexcept;
    /// Never refuses. TransportCallbacks::transferred() follows, perhaps before this returns.
    void start(Transfer& transfer) noexcept;

    /// Returns how many things happened.
    int progress() noexcept;

    /// Changes whenever a message or a transfer has come or gone.
    std::uint64_t activity() noexcept;
    void visit_pending(const VisitPending& visit);
    /// Each peer that this rank is waiting for, once.
    std::vector<Peer*> awaited_peers() noexcept;

    /// The protocol must live until it is replaced, perhaps by null.
    void attach(Protocol* protocol) noexcept {
        protocol_ = protocol;
        lanes_.has_protocol = protocol != nullptr;
    }
    [[nodiscard]] const Services& services() const noexcept { return services_; }
    Lock& lock() noexcept { return lock_; }

    // The rest is for the Protocol, which holds the lock.

    Outbox& outbox() noexcept { return outbox_; }
    /// As start(), but it ends in Protocol::transferred(), and never before this returns.
    void enqueue(Transfer& transfer) noexcept {
        transfer.for_protocol = true;
        pipeline_.start(transfer);
    }
    void complete(Completion& completion) noexcept { completions_.push(completion); }
    /// Something has failed for want of this peer. Has the user told why, unless that was done.
    void report_loss(Peer& peer) noexcept;
    /// Runs pending callbacks, and unlocks around each. The caller must hold the lock exactly once.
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
    void warn(const Notice& notice) noexcept override { callbacks_.warn(notice); }
    void log(const std::string& line) noexcept override { callbacks_.log(line); }
    void fall_back(const std::string& reason) noexcept override;
    void trace(const Peer& peer, const std::string& step) noexcept override {
        callbacks_.trace(peer, step);
    }

    template <typename Call>
    void unlocked(Call call) noexcept {
        lock_.unlock();
        call();
        lock_.lock();
    }
    [[gnu::noinline]] void receive_slowly(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] void reject(Peer& from, Tag tag, Bytes message) noexcept;
    [[gnu::noinline]] int progress_waiting_work() noexcept;
    [[gnu::noinline]] void watch() noexcept;
    void run_failures() noexcept;
    [[nodiscard]] bool has_completions() const noexcept {
        return !completions_.empty() || !failures_.empty() || outbox_.has_sent() ||
               pipeline_.has_completed();
    }
    [[nodiscard]] bool protocol_is_busy() const noexcept {
        return protocol_ != nullptr && protocol_->busy;
    }
    int run_queued_completions() noexcept;

    TransportCallbacks& callbacks_;
    Lock lock_;
    const Settings settings_;
    const Services services_;
    Lanes lanes_;
    MemoryTable memories_;
    Outbox outbox_;
    rma::Pipeline pipeline_;
    Protocol* protocol_ = nullptr;
    Queue<Completion> completions_;
    std::deque<Failure> failures_;
    /// Why peers that have left are gone, until something needs one of them.
    std::unordered_map<const Peer*, Notice> unreported_;
    std::uint64_t arrivals_ = 0;
    unsigned polls_ = 0;
    bool has_watched_ = false;  // the ticker is due at once, when nothing has waited yet
    Ticker probe_ticker_{Millis(1000)};
};

}  // namespace vrdma
