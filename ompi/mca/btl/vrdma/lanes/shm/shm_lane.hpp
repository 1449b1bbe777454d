// The lane to ranks on this node.
#pragma once

#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lanes/shm/cross_copy.hpp"
#include "lanes/shm/doorbell.hpp"
#include "lanes/shm/local_peer.hpp"
#include "lanes/shm/polled_rings.hpp"

namespace vrdma::shm {

class ShmLane final : public Lane {
  public:
    /// Throws Error.
    explicit ShmLane(const Services& services);
    ~ShmLane() override;

    [[nodiscard]] const Address& address() const noexcept { return segment_.address(); }
    /// Null if the address is not of this node. Nothing is attached until the first message.
    LocalPeer* peer(PeerId id, const Address& address);

    /// Null unless the lane knows of it.
    Peer* find(PeerId id) noexcept {
        const auto found = peers_.find(id);
        return found != peers_.end() ? &found->second : nullptr;
    }

    std::byte* reserve(Peer& peer, std::size_t size) noexcept override;
    void commit(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool send(Peer& peer, Tag tag, Bytes head, const Payload& body, Haste haste) noexcept override;
    bool repeat(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool has_room_for(Peer& peer, std::size_t count, std::size_t size) noexcept override;
    bool is_present(Peer& peer) noexcept override;
    bool is_attentive(Peer& peer) noexcept override;
    bool reaches(Peer& peer, const Handle& handle) noexcept override;
    void start(Peer& peer, Copy& copy) noexcept override;
    cuda_reg::Pool& outbound() noexcept override { return outbound_; }
    cuda_reg::Pool& inbound() noexcept override { return inbound_; }
    const std::byte* view(Peer& peer, std::uint64_t address, std::size_t size) noexcept override;
    int progress() noexcept override {
        if (has_news()) [[unlikely]] {
            take_news();
        }
        int count = 0;
        // NOLINTNEXTLINE(modernize-loop-convert): a nested call may change them
        for (std::size_t i = 0; i < polled_.peers().size(); ++i) {
            if (polled_.peers()[i]->in->end.has_message()) {
                count += drain(*polled_.peers()[i]);
            }
        }
        return cross_copy_.idle() ? count : count + cross_copy_.progress();
    }
    /// As Port::await(), for any of the peers that are talking. Returns the one that has a message.
    [[gnu::always_inline]] Peer* await_any(unsigned looks, std::size_t likely_size) noexcept {
        const auto has_message = [](const LocalPeer* peer) { return peer->port.has_message(); };
        return looks > 1 || std::ranges::any_of(polled_.peers(), has_message)
                   ? await_polled(looks, likely_size)
                   : nullptr;
    }
    void deliver_next(Peer& peer) noexcept override;
    /// Has peers wake the background thread if they have long been waiting for this rank.
    void listen() noexcept { segment_.header().listens = 1; }
    /// Adds the descriptor by which peers wake a thread.
    void add_doorbell(std::vector<int>& descriptors) noexcept;
    /// As PolledRings::drop_all().
    bool stop_polling() noexcept { return polled_.drop_all(); }
    /// Call this now and then. It wakes the background threads of peers that have left a message
    /// unread.
    void tick() noexcept;
    /// Whether no copy is under way.
    [[nodiscard]] bool is_quiet() const noexcept { return cross_copy_.idle(); }
    std::string state_of(Peer& peer) override;
    void probe(Peer& peer) noexcept override;
    bool flush(Peer& /*peer*/) noexcept override { return true; }  // it is in the peer's memory

  private:
    /// False if the peer is gone, or has been lost because its segment cannot be mapped.
    bool attach(LocalPeer& peer) noexcept;
    /// Null, with the peer lost, if it cannot be done.
    Mapping map_part(LocalPeer& peer, const std::byte* start, std::size_t size) noexcept;
    [[gnu::noinline]] bool open_ring(LocalPeer& peer) noexcept;
    /// As reserve(), for a message that may be one of a stream.
    [[gnu::always_inline]] std::byte* reserve(LocalPeer& to, std::size_t size,
                                              bool is_streamed) noexcept;
    [[gnu::noinline]] bool reserve_and_send(Peer& peer, Tag tag, Bytes head,
                                            const Payload& body) noexcept;
    void note_writing(LocalPeer& to) noexcept {
        if (!std::exchange(to.is_written_to, true)) {
            written_to_.push_back(&to);
        }
    }
    /// Lets the ring to that peer grow if it has had much traffic lately.
    [[gnu::noinline]] void review(LocalPeer& to) noexcept;
    Peer* await_polled(unsigned looks, std::size_t likely_size) noexcept;
    void ring_bell(const LocalPeer& peer, std::uint32_t news) noexcept;
    [[nodiscard]] bool has_news() const noexcept { return Bell::has_news(bell_); }
    [[gnu::noinline]] void take_news() noexcept;
    void accept_claims() noexcept;
    void accept(LocalPeer& sender, std::size_t number) noexcept;
    void release_peer(LocalPeer& peer) noexcept;
    /// Looks whether the peer has finalized or died, and records the answer in `peer`.
    bool is_gone(LocalPeer& peer) noexcept;
    /// Arranges for a later progress call to deliver what is in the peer's ring, and then to report
    /// the peer as lost.
    void lose_once_drained(LocalPeer& peer) noexcept;
    [[gnu::noinline]] int drain(LocalPeer& from) noexcept;
    [[gnu::always_inline]] void deliver(LocalPeer& from, RingMessage record) noexcept;
    /// Handles a message that is meant for the lane itself.
    [[gnu::noinline]] void look_into(LocalPeer& peer, RingMessage record) noexcept;
    void lose(LocalPeer& peer, const std::string& why) noexcept;

    const Services& services_;
    Listener& listener_;
    Segment segment_;
    Bell::Word& bell_ = segment_.header().bell;
    cuda_reg::Region pool_region_;  // as a RingEnd's
    SendPool pool_;
    bool is_reserved_in_pool_ = false;
    cuda_reg::Region slots_;  // the segment's, as one arena
    std::optional<Doorbell> doorbell_;
    PolledRings polled_;
    std::size_t next_looked_at_ = 0;      // among those, by await_any()
    std::vector<LocalPeer*> written_to_;  // whose rings may hold a message that needs an answer
    unsigned grown_rings_ = 0;            // of those that this rank writes
    std::set<LocalPeer*> to_lose_;
    CrossCopy cross_copy_;
    std::unordered_map<PeerId, LocalPeer> peers_;
    cuda_reg::Pool outbound_;
    cuda_reg::Pool inbound_;
};

}  // namespace vrdma::shm
