// The lane to ranks on this node.
#pragma once

#include <set>
#include <unordered_map>
#include <vector>

#include "lanes/shm/cross_copy.hpp"
#include "lanes/shm/doorbell.hpp"
#include "lanes/shm/local_peer.hpp"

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
    bool is_present(Peer& peer) noexcept override;
    bool reaches(Peer& peer, const Handle& handle) noexcept override;
    void start(Peer& peer, Copy& copy) noexcept override;
    cuda_reg::Pool& outbound() noexcept override { return outbound_; }
    cuda_reg::Pool& inbound() noexcept override { return inbound_; }
    const std::byte* view(Peer& peer, std::uint64_t address, std::size_t size) noexcept override;
    int progress() noexcept override;
    void deliver_next(Peer& peer) noexcept override;
    void listen(std::vector<int>& descriptors, bool wants_room) noexcept override;
    /// Wakes the sleeping threads of peers for which there is a message, or the room that they
    /// want.
    void wake_peers() noexcept;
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
    bool open_ring(LocalPeer& peer) noexcept;
    [[gnu::noinline]] void accept_claims() noexcept;
    void release_peer(LocalPeer& peer) noexcept;
    /// Looks whether the peer has finalized or died, and records the answer in `peer`.
    bool is_gone(LocalPeer& peer) noexcept;
    /// Arranges for a later progress call to deliver what is in the peer's ring, and then to report
    /// the peer as lost.
    void lose_once_drained(LocalPeer& peer) noexcept;
    [[gnu::noinline]] int drain(LocalPeer& from) noexcept;
    [[gnu::always_inline]] void deliver(LocalPeer& from, Tag tag, Bytes message) noexcept;
    /// Handles a message that is meant for the lane itself.
    [[gnu::noinline]] void look_into(LocalPeer& peer, Bytes message) noexcept;
    void lose(LocalPeer& peer, const std::string& why) noexcept;

    const Services& services_;
    Listener& listener_;
    const std::size_t largest_;
    Segment segment_;
    cuda_reg::Region slots_;  // the segment's, as one arena
    std::optional<Doorbell> doorbell_;
    std::uint32_t accepted_generation_ = 0;
    std::vector<LocalPeer*> senders_;
    std::vector<LocalPeer*> receivers_;
    std::set<LocalPeer*> to_lose_;
    CrossCopy cross_copy_;
    std::unordered_map<PeerId, LocalPeer> peers_;
    cuda_reg::Pool outbound_;
    cuda_reg::Pool inbound_;
};

}  // namespace vrdma::shm
