// What each of the transport's users may do with it. A face is only a reference, so it costs
// nothing to make or to copy.
#pragma once

#include <cassert>

#include "engine/transport.hpp"

namespace vrdma {

/// For the BTL. Each call takes the lock.
class BtlFace {
  public:
    explicit BtlFace(Transport& transport) noexcept : transport_(transport) {}

    /// As Peer::try_send(). False while several threads use the transport.
    [[gnu::always_inline]] bool try_send(Peer& peer, Tag tag, Bytes head,
                                         Bytes body) const noexcept {
        const Lock::Biased guard(transport_.lock_);
        return guard && peer.try_send(tag, head, body);
    }
    /// As Outbox::write().
    bool write(Peer& peer, Tag tag, Bytes head, Bytes body) const noexcept {
        const std::scoped_lock guard(transport_.lock_);
        return Outbox::write(peer, tag, head, Payload::of(body));
    }
    /// As Outbox::send_now().
    template <typename Compose>
    bool send_now(Peer& peer, Tag tag, std::size_t size, Compose compose) const noexcept {
        const std::scoped_lock guard(transport_.lock_);
        return Outbox::send_now(peer, tag, size, compose);
    }

    /// Gives the fragment `size` bytes of room, until release_buffer().
    void allocate_buffer(Fragment& fragment, std::size_t size) const noexcept;
    void release_buffer(Fragment& fragment) const noexcept;
    /// True if the fragment has been sent. Otherwise it is queued, and TransportCallbacks::sent()
    /// follows.
    bool send(Fragment& fragment) const noexcept;

    /// Never fails. A null `peer` stands for any.
    Memory& register_memory(Peer* peer, void* base, std::size_t size, Access access) const noexcept;
    void deregister_memory(Memory& memory) const noexcept;
    /// Never refuses. TransportCallbacks::transferred() follows, perhaps before this returns.
    void start(Transfer& transfer) const noexcept;

  private:
    Transport& transport_;
};

/// What has become of a message that ProtocolFace::poll() has shown to its caller.
enum class Handling : std::uint8_t {
    done,
    by_lane,  // which is to deliver it in the usual way
    stays,    // in its port, and ends the poll
};

/// For a Protocol. It holds the lock for each call that does not say otherwise.
class ProtocolFace {
  public:
    explicit ProtocolFace(Transport& transport) noexcept : transport_(transport) {}

    // These need no lock.
    [[nodiscard]] Transport& whole() const noexcept { return transport_; }
    [[nodiscard]] const Services& services() const noexcept { return transport_.services_; }
    [[nodiscard]] Lock& lock() const noexcept { return transport_.lock_; }
    /// The matching layer, and the engine of windows. Each must live until it is replaced by null.
    void attach_matching(Protocol* protocol) const noexcept;
    void attach_windows(Protocol* protocol) const noexcept;
    /// Counts the open windows that are not mapped. The caller holds the lock.
    void count_windows(int change) const noexcept { locked().waits_.open_windows += change; }
    /// The report at the end of the job uses this after the matching layer has gone.
    void describe_sends_by(DescribeSends* describe) const noexcept {
        transport_.describe_sends_ = describe;
    }

    [[nodiscard]] Outbox& outbox() const noexcept { return locked().outbox_; }
    [[nodiscard]] Copier& copier() const noexcept { return locked().copier_; }
    [[nodiscard]] rma::Pipeline& pipeline() const noexcept { return locked().pipeline_; }

    /// The Memory takes over the payload's event. It is pinned only if it is for `direct` copies.
    Memory& register_payload(Peer* peer, Payload& payload, Access access,
                             bool direct) const noexcept {
        return locked().register_payload(peer, payload, access, direct);
    }
    /// Registers memory for all kinds of access: by peers on the verbs lane if `for_verbs`, and
    /// otherwise by those of this node.
    [[nodiscard]] Memory& expose(Payload payload, bool for_verbs) const noexcept;
    void deregister_memory(Memory& memory) const noexcept { locked().memories_.release(memory); }

    void complete(Completion& completion) const noexcept { locked().completions_.push(completion); }
    /// A request has failed because this peer is lost. Tells the user why, unless that has been
    /// done.
    void report_loss(Peer& peer) const noexcept { locked().report_loss(peer); }
    /// So many of the messages that have come or gone are no sign that the program makes progress.
    void count_chatter(unsigned messages) const noexcept { locked().chatter_ += messages; }
    /// Runs pending callbacks. The caller holds the lock exactly once.
    [[gnu::always_inline]] int run_completions() const noexcept {
        return locked().run_completions();
    }
    /// Sends the messages that were held back to share a packet. Call this before the program
    /// waits.
    void end_bursts() const noexcept {
        if (services().is_in_burst.load(std::memory_order_relaxed)) [[unlikely]] {
            locked().lanes_.end_bursts();
        }
    }

    /// Whether progress would find nothing to do, and no other thread wants the core.
    [[nodiscard, gnu::always_inline]] bool is_idle() const noexcept {
        return !services().is_core_wanted.load(std::memory_order_relaxed) && locked().is_idle();
    }
    /// How often a thread that has nothing else to do may look at a port.
    [[nodiscard, gnu::always_inline]] unsigned looks() const noexcept {
        return lock().is_biased() && !locked().has_waiting_work() && !locked().has_completions() &&
                       transport_.lanes_.are_quiet()
                   ? transport_.waits_.looks()
                   : 1;
    }
    /// As Port::await(). If the caller `waits`, it looks for a while.
    [[gnu::always_inline]] bool await(Peer& peer, bool waits, std::size_t likely_size,
                                      bool may_answer = true) const noexcept {
        return peer.port.await(
            [&]() __attribute__((always_inline)) { return waits ? looks() : 1; }, likely_size,
            may_answer);
    }
    /// As Waits::give_way_to(), if another thread wants the core.
    [[gnu::always_inline]] bool give_way_to(Peer& peer) const noexcept {
        return services().is_core_wanted.load(std::memory_order_relaxed) &&
               transport_.waits_.give_way_to(locked(), peer);
    }
    /// The caller has dealt with that message.
    [[gnu::always_inline]] void consume(Peer& peer) const noexcept {
        peer.port.consume();
        peer.has_spoken = true;
        ++locked().arrivals_;
        transport_.waits_.note_event();
    }
    /// Delivers the messages that a peer's port has, until `done()`, and returns whether that
    /// holds. With no peer, it takes any that is talking. If the caller `waits`, it looks for a
    /// while. `take(peer, record)` may handle one inline, and returns a Handling. The caller
    /// holds the lock exactly once.
    template <typename Take, typename Done>
    [[gnu::always_inline]] bool poll(Peer* peer, bool waits, std::size_t likely_size, Take take,
                                     Done done) const noexcept {
        constexpr int most = 256;  // before all else has its turn
        for (int taken = 0; taken < most; ++taken) {
            Peer* from = peer == nullptr || serves_all(*peer)
                             ? await_any(waits ? looks() : 1, likely_size)
                         : await(*peer, waits, likely_size) ? peer
                                                            : nullptr;
            if (from == nullptr) {
                break;
            }
            const Handling handling = take(*from, from->port.peek());
            if (handling == Handling::stays) {
                return true;
            }
            if (handling == Handling::done) [[likely]] {
                consume(*from);
            } else {
                from->lane.deliver_next(*from);
                transport_.waits_.note_event();
            }
            if (done()) {
                return true;
            }
        }
        return false;
    }

  private:
    /// Whether a thread that waits for that peer should look at all others too.
    [[nodiscard, gnu::always_inline]] bool serves_all(const Peer& peer) const noexcept {
        return transport_.waits_.is_attending() && peer.id != services().me;
    }
    [[gnu::always_inline]] Peer* await_any(unsigned most_looks,
                                           std::size_t likely_size) const noexcept {
        Peer* from = locked().lanes_.await_any(most_looks, likely_size);
        if (from != nullptr) {
            transport_.speaker_.store(from->id, std::memory_order_relaxed);
        }
        return from;
    }
    [[nodiscard, gnu::always_inline]] Transport& locked() const noexcept {
        assert(lock().depth() > 0);
        return transport_;
    }

    Transport& transport_;
};

/// For the report. Each call takes the lock.
class ReportFace {
  public:
    explicit ReportFace(Transport& transport) noexcept : transport_(transport) {}

    /// Has the waits keep an account from now on, which lives as long as the transport.
    [[nodiscard]] Account& open_account() const;
    /// Whether a thread is in a wait. It needs no lock.
    [[nodiscard]] bool is_rank_waiting() const noexcept { return transport_.is_rank_waiting(); }
    /// For a thread that is not the program's. Calls `read` under the lock, unless another thread
    /// holds that, and returns whether it has.
    [[nodiscard]] bool as_guest(const std::function<void()>& read) const;
    /// Changes whenever a message or a transfer has come or gone.
    [[nodiscard]] std::uint64_t activity() const noexcept;
    void visit_pending(const VisitPending& visit) const;
    /// Each peer that this rank is waiting for, once.
    [[nodiscard]] std::vector<Peer*> awaited_peers() const noexcept;
    /// As DescribeSends. It is empty under ob1.
    [[nodiscard]] std::vector<std::string> describe_sends(const Peer& peer) const;

  private:
    Transport& transport_;
};

}  // namespace vrdma
