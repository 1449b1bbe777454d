// Large copies straight between two processes, by cross-memory attach (CMA).
//
// The rank that reads offers half of the work to the owner, which is usually spinning in MPI_Wait.
// If the owner has not taken it by the time the first half is done, the reader takes it back, so
// it never depends on the owner calling MPI.
#pragma once

#include <vector>

#include "shm/neighbour.hpp"

namespace vrdma::shm {

class CrossCopy {
  public:
    explicit CrossCopy(const Services& services);

    /// Tries it once for each peer.
    bool works(Neighbour& peer) noexcept;
    void start(Neighbour& peer, Copy& copy) noexcept;
    /// Acts on a message with tag::offer. False if it is malformed.
    bool consider(Neighbour& peer, Bytes message) noexcept;

    [[nodiscard]] bool idle() const noexcept { return shared_.empty(); }
    int progress() noexcept;

  private:
    /// A read whose second half the owner is writing.
    struct Shared {
        Neighbour* peer;
        Copy* copy;
        std::atomic<std::uint64_t>* word;
        bool first_half_done;
    };

    std::atomic<std::uint64_t>* offer(Neighbour& peer, const Copy& copy) noexcept;
    bool move(Neighbour& peer, Direction direction, std::byte* local, std::uint64_t remote,
              std::size_t size) noexcept;
    bool read_second_half(Neighbour& peer, const Copy& copy) noexcept;

    const Services& services_;
    std::uint64_t offers_made_ = 0;
    std::vector<Shared> shared_;
};

}  // namespace vrdma::shm
