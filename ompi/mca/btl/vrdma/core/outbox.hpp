// Sending that never refuses: what a lane has no room for waits in its peer's backlog, in order.
#pragma once

#include <memory>
#include <vector>

#include "core/lane.hpp"
#include "core/ring.hpp"
#include "core/sized_pools.hpp"

namespace vrdma {

/// A message put together ahead of sending: `size` bytes at `data`, then `tail`.
struct Fragment {
    std::byte* data = nullptr;
    std::size_t size = 0;
    Bytes tail;  // the caller's own host memory, untouched until the fragment is sent
    Tag tag = 0;
    Peer* peer = nullptr;
    bool delivered = false;    // once it has left the backlog: false if the peer was lost
    bool is_optional = false;  // a peer that has left does not miss it

    Fragment* next = nullptr;
    cuda_reg::Buffer* buffer = nullptr;
    std::vector<std::byte> overflow;  // in place of `buffer`, when the pools have run out
};

class Outbox {
  public:
    explicit Outbox(const Services& services);

    /// Has `fill(std::byte*)` write a message straight into the lane, unless it would have to wait.
    template <typename Fill>
    static bool send_now(Peer& peer, Tag tag, std::size_t size, Fill fill) noexcept {
        return peer.backlog.empty() && write(peer, tag, size, fill);
    }

    /// As send_now(), with no call at all, for what is no longer than a cache line. Otherwise
    /// false.
    template <typename Fill>
    [[gnu::always_inline]] static bool send_short(Peer& peer, Tag tag, std::size_t size,
                                                  Fill fill) noexcept {
        RingWriter* ring = peer.backlog.empty() ? peer.ring : nullptr;
        if (ring == nullptr || !ring->write_short(tag, size, fill)) {
            return false;
        }
        peer.count_message(size);
        return true;
    }

    /// Room in the lane for a message that is next in order, or null. commit() must follow.
    static std::byte* reserve(Peer& peer, std::size_t size) noexcept {
        if (!peer.backlog.empty() || peer.lost) {
            return nullptr;
        }
        return peer.ring != nullptr ? peer.ring->reserve(size) : peer.lane.reserve(peer, size);
    }
    static void commit(Peer& peer, Tag tag, std::size_t size) noexcept {
        peer.ring != nullptr ? peer.ring->commit(tag, size) : peer.lane.commit(peer, tag, size);
        peer.count_message(size);
    }

    /// Gives the fragment `size` bytes at `data`, pinned as long as the pools last.
    void allocate_buffer(Fragment& fragment, std::size_t size) noexcept;
    static void release_buffer(Fragment& fragment) noexcept;

    /// True if it has gone. Otherwise next_sent() yields it later.
    bool send(Fragment& fragment) noexcept;
    /// Sends a copy of one of the transport's own messages.
    void post(Peer& peer, Tag tag, Bytes message) noexcept;
    /// Adds one of those to the backlog, with `size` bytes that the caller is to fill in.
    std::byte* queue(Peer& peer, Tag tag, std::size_t size) noexcept;

    [[nodiscard]] bool idle() const noexcept { return blocked_.empty(); }
    int progress() noexcept;
    [[nodiscard]] bool has_sent() const noexcept { return !sent_.empty(); }
    Fragment* next_sent() noexcept { return sent_.pop(); }
    /// Peers that have a backlog.
    [[nodiscard]] const std::vector<Peer*>& blocked() const noexcept { return blocked_; }

  private:
    template <typename Fill>
    static bool write(Peer& peer, Tag tag, std::size_t size, Fill fill) noexcept {
        std::byte* room = peer.lost ? nullptr : peer.lane.reserve(peer, size);
        if (room == nullptr) {
            return false;
        }
        fill(room);
        commit(peer, tag, size);
        return true;
    }
    static bool write(Fragment& fragment) noexcept;
    void hold(Fragment& fragment) noexcept;

    Counters& counters_;
    SizedPools pools_;
    Recycler<Fragment> own_;
    std::vector<Peer*> blocked_;
    Queue<Fragment> sent_;
};

}  // namespace vrdma
