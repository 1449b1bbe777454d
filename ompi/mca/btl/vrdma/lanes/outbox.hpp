// Sending that never refuses: what a lane has no room for waits in its peer's backlog, in order.
#pragma once

#include <memory>
#include <vector>

#include "datatypes/payload.hpp"
#include "lanes/lane.hpp"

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
        std::byte* room =
            peer.backlog.empty() && !peer.lost ? peer.lane.reserve(peer, size) : nullptr;
        if (room != nullptr) {
            compose(room);
            peer.lane.commit(peer, tag, size);
            peer.count_message(size);
        }
        return room != nullptr;
    }

    /// Gives the fragment `size` bytes at `data`. They are pinned memory, unless the pools have run
    /// out.
    void allocate_buffer(Fragment& fragment, std::size_t size) noexcept;
    static void release_buffer(Fragment& fragment) noexcept;

    /// True if the fragment has been sent. Otherwise it is queued, and next_sent() returns it
    /// later.
    bool send(Fragment& fragment) noexcept;
    /// Writes `head` and a host payload straight into the lane. False if there is no room just now.
    static bool write(Peer& peer, Tag tag, Bytes head, const Payload& body,
                      Haste haste = Haste::at_once) noexcept {
        return peer.backlog.empty() && pass_to_lane(peer, tag, head, body, haste);
    }
    /// As Lane::repeat().
    static bool repeat(Peer& peer, Tag tag, std::size_t size) noexcept {
        const bool has_gone =
            peer.backlog.empty() && !peer.lost && peer.lane.repeat(peer, tag, size);
        if (has_gone) {
            peer.count_message(size);
        }
        return has_gone;
    }
    /// Sends one of the transport's own messages. If the lane has no room, a copy of it is queued.
    void post(Peer& peer, Tag tag, Bytes head, const Payload& body) noexcept {
        if (!write(peer, tag, head, body)) [[unlikely]] {
            hold_copy(peer, tag, head, body);
        }
    }

    [[nodiscard]] bool idle() const noexcept { return blocked_.empty(); }
    int progress() noexcept;
    [[nodiscard]] bool has_sent() const noexcept { return !sent_.empty(); }
    Fragment* next_sent() noexcept { return sent_.pop(); }
    /// Peers that have a backlog.
    [[nodiscard]] const std::vector<Peer*>& blocked() const noexcept { return blocked_; }

  private:
    static bool pass_to_lane(Peer& peer, Tag tag, Bytes head, const Payload& body,
                             Haste haste) noexcept {
        const bool has_gone = !peer.lost && peer.lane.send(peer, tag, head, body, haste);
        if (has_gone) {
            peer.count_message(head.size() + body.size);
        }
        return has_gone;
    }
    /// One of ours may share a packet with those behind it, if there are any.
    static bool write(Fragment& fragment, bool is_last) noexcept;
    void hold(Fragment& fragment) noexcept;
    [[gnu::noinline]] void hold_copy(Peer& peer, Tag tag, Bytes head, const Payload& body) noexcept;

    Counters& counters_;
    Alarm& alarm_;
    SizedPools pools_;
    Recycler<Fragment> own_;
    std::vector<Peer*> blocked_;
    Queue<Fragment> sent_;
};

}  // namespace vrdma
