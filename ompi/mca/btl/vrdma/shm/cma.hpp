// Reading and writing another process's memory through the kernel: cross-memory attach (CMA).
#pragma once

#include "shm/local_peer.hpp"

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

    /// Tries it once for each peer.
    bool works(LocalPeer& peer) noexcept;
    /// In one system call, as a rule. After a failure, any part may have been copied.
    bool move(LocalPeer& peer, Direction direction, std::span<const Range> ranges) noexcept;

  private:
    const Services& services_;
};

}  // namespace vrdma::shm
