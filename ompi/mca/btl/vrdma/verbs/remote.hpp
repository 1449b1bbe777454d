// A peer over verbs.
#pragma once

#include <memory>
#include <vector>

#include "core/clock.hpp"
#include "verbs/message_queue.hpp"
#include "verbs/rdma_queue.hpp"

namespace vrdma::verbs {

/// What exists only for a peer that we talk to.
struct Conversation {
    MessageQueue messages;
    RdmaQueue rdma;
    /// The latest that we know of. `usable` says whether the two queues are attached to it.
    std::shared_ptr<Connection> connection;
    bool usable = false;
    bool left = false;     // the peer has finalized
    bool watched = false;  // it is on the lane's list of peers with business pending

    /// Connections that have failed in a row with nothing getting through, and since when.
    unsigned failures = 0;
    Millis failing_since{};
    std::uint32_t headway_at_failure = 0;

    /// Changes whenever something gets through.
    [[nodiscard]] std::uint32_t headway() const noexcept {
        return messages.acknowledged() + rdma.successes();
    }
    std::uint32_t headway_at_probe = 0;
};

struct Remote : Peer {
    Remote(Lane& its_lane, PeerId its_id, const Card& its_card)
        : Peer(its_lane, its_id), card(its_card) {}

    const Card card;
    std::unique_ptr<Conversation> talk;
};

}  // namespace vrdma::verbs
