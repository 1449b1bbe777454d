// A peer over verbs.
#pragma once

#include <memory>

#include "core/clock.hpp"
#include "verbs/message_queue.hpp"
#include "verbs/rdma_queue.hpp"

namespace vrdma::verbs {

/// What exists only for a peer that we talk to.
struct Conversation {
    Conversation(Paths its_paths, RdmaStock& stock)
        : paths(std::move(its_paths)), rdma(paths, stock) {
        paths.weigh();
    }

    /// Changes whenever something gets through.
    [[nodiscard]] std::uint32_t headway() const noexcept {
        return messages.acknowledged() + rdma.successes();
    }

    /// One send buffer of its own, made if other peers hold all of the shared ones.
    std::unique_ptr<cuda_reg::Pool> spare;
    MessageQueue messages;
    Paths paths;
    RdmaQueue rdma;
    bool watched = false;  // it is on the lane's list of peers with business pending
    unsigned retired = 0;  // its dead connections that the lane still keeps

    /// Connections that have failed in a row with nothing getting through, and since when.
    unsigned failures = 0;
    Millis failing_since{};
    std::uint32_t headway_at_failure = 0;
    std::uint32_t headway_at_probe = 0;
};

struct Remote : Peer {
    Remote(Lane& its_lane, PeerId its_id, const Card& its_card)
        : Peer(its_lane, its_id), card(its_card) {
        over_verbs = this;
    }

    bool left = false;  // it has finalized
    const Card card;
    std::unique_ptr<Conversation> talk;  // from first use until it has left
};

}  // namespace vrdma::verbs
