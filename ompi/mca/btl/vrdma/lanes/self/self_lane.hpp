// The lane from a process to itself.
#pragma once

#include "lanes/lane.hpp"

namespace vrdma {

class SelfLane final : public Lane {
  public:
    explicit SelfLane(const Services& services);

    Peer& peer() noexcept { return me_; }

    std::byte* reserve(Peer& peer, std::size_t size) noexcept override;
    void commit(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool is_present(Peer& /*peer*/) noexcept override { return true; }
    bool reaches(Peer& /*peer*/, const Handle& /*handle*/) noexcept override { return true; }
    void start(Peer& peer, Copy& copy) noexcept override;
    cuda_reg::Pool& outbound() noexcept override { return buffers_; }
    cuda_reg::Pool& inbound() noexcept override { return buffers_; }
    const std::byte* view(Peer& peer, std::uint64_t address, std::size_t size) noexcept override;
    int progress() noexcept override { return reader_.has_message() ? deliver() : 0; }
    void deliver_next(Peer& peer) noexcept override;
    void probe(Peer& /*peer*/) noexcept override {}
    bool flush(Peer& /*peer*/) noexcept override { return true; }

  private:
    int deliver() noexcept;

    Listener& listener_;
    Peer me_;
    RingControl control_{};
    cuda_reg::Region memory_;
    RingWriter writer_;
    RingReader reader_;
    cuda_reg::Pool buffers_;  // enough for both ends of the one flow
};

}  // namespace vrdma
