// Keeps dynamic windows from deadlocking in Open MPI 4.1.4 and earlier.
//
// There, osc/rdma locks a remote rank's list of regions exclusively, reads the list's length, and
// then waits for ever to share that same lock. We know those three steps, and hide from the third
// the lock that the first took. No correct use of a lock looks like them.
#pragma once

#include <charconv>
#include <string_view>

#include "core/lane.hpp"

namespace vrdma::btl {

class Relock {
  public:
    /// A site can replace the version string with any text, and is then taken to need it.
    static bool is_needed_by(std::string_view version) {
        unsigned release = 0;
        if (version.starts_with("4.1.")) {
            std::from_chars(version.data() + 4, version.data() + version.size(), release);
        }
        return release <= 4;
    }

    /// To be shown each one-sided operation of a thread. Returns the bits to clear in its result.
    std::uint64_t bits_to_hide(const Peer& peer, const Copy& step) noexcept {
        const bool atomic = step.direction == Direction::atomic;
        if (atomic && step.atomic.adds == 0 && step.atomic.compare == 0 &&
            step.atomic.operand == exclusive) {
            peer_ = &peer;
            lock_ = step.remote;
            length_read_ = false;
        } else if (&peer == peer_ && step.direction == Direction::read) {
            length_read_ =
                length_read_ || (step.remote == lock_ + length_offset && step.size == sizeof lock_);
        } else if (&peer == peer_ && atomic && step.remote == lock_) {
            peer_ = nullptr;
            return length_read_ && step.atomic.adds != 0 && step.atomic.operand == 1 ? exclusive
                                                                                     : 0;
        }
        return 0;
    }

  private:
    static constexpr std::uint64_t exclusive = std::uint64_t{1} << 63U;
    static constexpr std::uint64_t length_offset = 16;

    const Peer* peer_ = nullptr;
    std::uint64_t lock_ = 0;
    bool length_read_ = false;
};

}  // namespace vrdma::btl
