// Follows a rank for its report: since when each thing has been pending, how long the rank has
// waited for each peer, and whether it has stalled. It samples, so the data path reads no clock.
#pragma once

#include <map>

#include "engine/faces.hpp"

namespace vrdma {

class Observer {
  public:
    struct Entry : Pending {
        std::uint32_t seconds;  // at least
    };

    explicit Observer(Transport& transport) : transport_(transport) {}

    /// Call this from each progress call. Returns how long the rank has been in MPI with nothing
    /// sent or received.
    Millis sample(Millis time);
    /// The requests that are pending, the oldest first.
    std::vector<Entry> pending(Millis time);
    [[nodiscard]] Millis waited_for(PeerId peer) const;

  private:
    Transport& transport_;
    Millis sampled_{};
    Millis next_walk_{};
    Millis active_{};
    std::uint64_t activity_ = 0;
    std::map<PeerId, Millis> waited_;
};

}  // namespace vrdma
