// The owner's end of the direct paths: says when device memory may be read, gives out its IPC
// handle, and takes that back once the program has freed the memory.
#pragma once

#include <list>
#include <set>

#include "rma/staging.hpp"

namespace vrdma::rma {

/// Whether the peer needs an IPC handle to read our device memory, and we to read its.
inline bool is_local_peer(const Peer& peer, const Services& services) {
    return peer.lane.traits.is_local && peer.id != services.me;
}

/// Offers the first `most` items to `is_over`, and moves those that go on to the back, so that one
/// call takes no longer when many items wait. Returns how many were over.
template <class Item, class Test>
int poll_in_turn(std::list<Item>& items, Test is_over, std::size_t most = 64) {
    int ended = 0;
    for (std::size_t left = std::min(items.size(), most); left > 0; --left) {
        if (is_over(items.front())) {
            items.pop_front();
            ++ended;
        } else {
            items.splice(items.end(), items, items.begin());
        }
    }
    return ended;
}

class Grants {
  public:
    explicit Grants(Staging& staging) : staging_(staging) {}

    bool on_inquiry(Peer& peer, const Inquiry& inquiry) noexcept;

    [[nodiscard]] bool idle() const noexcept { return inquiries_.empty() && shared_.empty(); }
    int progress() noexcept;
    /// Revokes what has been freed. CUDA tells nobody of that, so call it now and then.
    void sweep() noexcept;

  private:
    struct Shared {
        Peer* with;
        cuda_reg::Allocation allocation;
    };

    /// False while it has to wait.
    bool answer(Peer& peer, const Inquiry& inquiry) noexcept;
    bool share(Peer& peer, const Memory& memory, Grant& grant) noexcept;

    Staging& staging_;
    std::list<std::pair<Peer*, Inquiry>> inquiries_;
    std::list<Shared> shared_;  // in the order in which they are to be checked
    std::set<std::pair<Peer*, std::uint64_t>> shared_ids_;
};

}  // namespace vrdma::rma
