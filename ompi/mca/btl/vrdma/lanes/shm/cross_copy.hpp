// Gets and puts between two processes of a node.
//
// Copies that come in a row make one batch, as a system call costs as much as copying 16 KiB. The
// owner of the far memory is usually spinning in MPI_Wait, so it is offered work: the second half
// of each long copy, or all of a run of short ones, whose data then goes through the ring. An offer
// that it does not take in time is withdrawn, so nothing depends on the owner calling MPI.
#pragma once

#include <chrono>
#include <vector>

#include "core/clock.hpp"
#include "lanes/shm/cma.hpp"

namespace vrdma::shm {

class CrossCopy {
  public:
    explicit CrossCopy(const Services& services);

    bool works(LocalPeer& peer) noexcept { return cma_.works(peer); }
    /// The peer's `out` ring is open.
    void start(LocalPeer& peer, Copy& copy) noexcept;
    /// Acts on a message with tag::offer. False if it is malformed.
    bool consider(LocalPeer& peer, Bytes message) noexcept;

    [[nodiscard]] bool idle() const noexcept { return !busy_; }
    int progress() noexcept;

  private:
    enum class Part : std::uint8_t { whole, first_halves, second_halves };

    struct Batch {
        LocalPeer* peer = nullptr;
        Queue<Copy> copies;
        std::size_t count = 0;
        std::size_t bytes = 0;
        bool are_short = true;  // all of them
        // The members below are set once the owner has been offered a part.
        Part offered = Part::whole;
        std::atomic<std::uint64_t>* word = nullptr;
        const std::byte* enclosed = nullptr;  // the data, in the ring
        std::uint64_t position = 0;           // of the offer there
        unsigned looks = 0;                   // at a word that was still open
        Clock::time_point deadline{};
        bool own_part_done = true;
    };
    using Ranges = std::array<Range, Cma::most_ranges>;

    /// Whether the copy may be added to the batch that is being gathered, which is not empty.
    [[nodiscard]] bool may_join(const LocalPeer& peer, const Copy& copy) const noexcept;
    static std::span<Range> list(const Batch& batch, Part part, Ranges& ranges) noexcept;
    bool move(const Batch& batch, Part part) noexcept;
    bool offer(Batch& batch, Part part) noexcept;
    void start_batch() noexcept;
    bool is_overdue(Batch& batch) const noexcept;
    /// Takes what the owner has written into an offer. False if later messages have overwritten it.
    static bool take_enclosed(const Batch& batch) noexcept;
    /// Returns whether the batch has ended.
    bool try_finish(Batch& batch) noexcept;
    std::size_t finish_offers() noexcept;
    static void finish(Batch& batch, bool done) noexcept;

    Listener& listener_;
    const std::atomic<bool>& is_core_wanted_;
    const bool& in_background_;
    Cma cma_;
    const std::size_t most_copies_;
    bool busy_ = false;  // since the last progress call, or still
    std::uint8_t polls_ = 0;
    std::uint64_t offers_made_ = 0;
    Batch gathering_;
    std::vector<Batch> offered_;
    Ticker probe_ticker_{Millis(1000)};
};

}  // namespace vrdma::shm
