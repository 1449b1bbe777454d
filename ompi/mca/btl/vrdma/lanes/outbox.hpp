// Sending that never refuses: what a lane has no room for waits in its peer's backlog, in order.
#pragma once

#include <memory>
#include <vector>

#include "datatypes/payload.hpp"
#include "lanes/lane.hpp"
#include "lanes/ring.hpp"
#include "memory/sized_pools.hpp"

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

    /// Has `compose(std::byte*)` write a message straight into the lane, unless it would have to
    /// wait.
    template <typename Compose>
    static bool send_now(Peer& peer, Tag tag, std::size_t size, Compose compose) noexcept {
        return peer.backlog.empty() && write(peer, tag, size, compose);
    }

    /// As send_now(), but fully inlined. Returns false for a message that is longer than a cache
    /// line.
    template <typename Compose>
    [[gnu::always_inline]] static bool send_short(Peer& peer, Tag tag, std::size_t size,
                                                  Compose compose) noexcept {
        RingWriter* ring = peer.backlog.empty() ? peer.ring : nullptr;
        if (ring == nullptr || !ring->write_short(tag, size, compose)) {
            return false;
        }
        peer.count_message(size);
        return true;
    }

    /// Copies `head`, then `body`, to the room that send_now() has passed on.
    static void fill(Peer& peer, std::byte* room, Bytes head, Bytes body) noexcept {
        if (peer.ring != nullptr) {
            peer.ring->fill(room, head, body);
        } else {
            copy_bytes(room, head);
            copy_bytes(room + head.size(), body);
        }
    }

    /// Gives the fragment `size` bytes at `data`. They are pinned memory, unless the pools have run
    /// out.
    void allocate_buffer(Fragment& fragment, std::size_t size) noexcept;
    static void release_buffer(Fragment& fragment) noexcept;

    /// True if the fragment has been sent. Otherwise it is queued, and next_sent() returns it
    /// later.
    bool send(Fragment& fragment) noexcept;
    /// Writes `head`, and then `size` packed bytes of host memory from `offset` on, straight into
    /// the lane. False if there is no room just now.
    static bool write(Peer& peer, Tag tag, Bytes head, const Payload& body, std::size_t offset,
                      std::size_t size) noexcept;
    /// These send one of the transport's own messages. If the lane has no room, a copy of it is
    /// queued.
    void post(Peer& peer, Tag tag, Bytes head, const Payload& body) noexcept;
    void post(Peer& peer, Tag tag, Bytes head, Bytes body) noexcept {
        post(peer, tag, head, Payload{const_cast<std::byte*>(body.data()), body.size()});
    }

    [[nodiscard]] bool idle() const noexcept { return blocked_.empty(); }
    int progress() noexcept;
    [[nodiscard]] bool has_sent() const noexcept { return !sent_.empty(); }
    Fragment* next_sent() noexcept { return sent_.pop(); }
    /// Peers that have a backlog.
    [[nodiscard]] const std::vector<Peer*>& blocked() const noexcept { return blocked_; }

  private:
    template <typename Compose>
    static bool write(Peer& peer, Tag tag, std::size_t size, Compose compose) noexcept {
        if (peer.lost) {
            return false;
        }
        std::byte* room =
            peer.ring != nullptr ? peer.ring->reserve(size) : peer.lane.reserve(peer, size);
        if (room == nullptr) {
            return false;
        }
        compose(room);
        peer.ring != nullptr ? peer.ring->commit(tag, size) : peer.lane.commit(peer, tag, size);
        peer.count_message(size);
        return true;
    }
    static bool write(Fragment& fragment) noexcept;
    /// Sends the first message of the peer's backlog, which may share a packet with the next.
    static bool write_first(Peer& peer) noexcept;
    void hold(Fragment& fragment) noexcept;

    Counters& counters_;
    Alarm& alarm_;
    SizedPools pools_;
    Recycler<Fragment> own_;
    std::vector<Peer*> blocked_;
    Queue<Fragment> sent_;
};

}  // namespace vrdma
