// Reading and writing another process's memory through the kernel: cross-memory attach (CMA).
#pragma once

#include "lanes/shm/local_peer.hpp"

namespace vrdma::shm {

struct Range {
    std::uint64_t local;
    std::uint64_t remote;
    std::uint64_t size;
};

class Cma {
  public:
    static constexpr std::size_t most_ranges = 64;

    explicit Cma(const Services& services);

    /// Whether cross-memory attach reaches this peer. It is tried once for each.
    bool works(LocalPeer& peer) noexcept;
    /// Copies the ranges, usually in one system call. After a failure, any part may have been
    /// copied.
    bool move(LocalPeer& peer, Direction direction, std::span<const Range> ranges) noexcept;

  private:
    const Services& services_;
};

}  // namespace vrdma::shm
