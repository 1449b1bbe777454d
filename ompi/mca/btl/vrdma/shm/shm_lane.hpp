// The lane to ranks on this node.
#pragma once

#include <unordered_map>
#include <vector>

#include "shm/cross_copy.hpp"
#include "shm/neighbour.hpp"

namespace vrdma::shm {

class ShmLane final : public Lane {
  public:
    /// Throws Error.
    explicit ShmLane(const Services& services);
    ~ShmLane() override;

    [[nodiscard]] const Card& card() const noexcept { return segment_.card(); }
    /// Null if the card is not of this node. Nothing is attached until the first message.
    Neighbour* peer(PeerId id, const Card& card);

    std::byte* reserve(Peer& peer, std::size_t size) noexcept override;
    void commit(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool is_present(Peer& peer) noexcept override;
    bool reaches(Peer& peer, const Handle& handle) noexcept override;
    void start(Peer& peer, Copy& copy) noexcept override;
    cuda_reg::Pool& outbound() noexcept override { return outbound_; }
    cuda_reg::Pool& inbound() noexcept override { return inbound_; }
    const std::byte* view(Peer& peer, std::uint64_t address, std::size_t size) noexcept override;
    int progress() noexcept override;
    std::string state_of(Peer& peer) override;
    void probe(Peer& peer) noexcept override;
    bool flush(Peer& /*peer*/) noexcept override { return true; }  // it is in the peer's memory

  private:
    /// Throws std::system_error.
    void map_segment(Neighbour& peer);
    bool attach(Neighbour& peer) noexcept;
    /// Null, with the peer lost, if it cannot be done.
    Segment::Mapping map_part(Neighbour& peer, const std::byte* start, std::size_t size) noexcept;
    bool open_ring(Neighbour& peer) noexcept;
    [[gnu::noinline]] void answer_knocks() noexcept;
    void let_go(Neighbour& peer) noexcept;
    /// Null if it is still there.
    [[nodiscard]] const char* why_gone(const Neighbour& peer) const noexcept;
    [[gnu::noinline]] int drain(Neighbour& from) noexcept;
    /// A message that is the lane's own business.
    [[gnu::noinline]] void look_into(Neighbour& peer, Bytes message) noexcept;
    void lose(Neighbour& peer, const std::string& why) noexcept;

    const Services& services_;
    Listener& listener_;
    const std::size_t largest_;
    Segment segment_;
    std::uint32_t knocks_answered_ = 0;
    std::vector<Neighbour*> senders_;
    CrossCopy cross_copy_;
    std::unordered_map<PeerId, Neighbour> peers_;
    cuda_reg::Pool outbound_;
    cuda_reg::Pool inbound_;
};

}  // namespace vrdma::shm
