#include "lanes/outbox.hpp"

#include <algorithm>

namespace vrdma {
namespace {

/// Only whole cache lines can bypass the caches, so rows are first packed side by side.
[[gnu::noinline]] void pack_and_copy_in(RingWriter& ring, const Payload& body, std::size_t offset,
                                        std::span<std::byte> room) {
    std::array<std::byte, std::size_t{17} << 10U> between;  // NOLINT: written before it is read
    for (std::size_t done = 0; done < room.size(); done += between.size()) {
        const auto part = std::span(between).first(std::min(between.size(), room.size() - done));
        body.pack(offset + done, part);
        ring.copy_in(&room[done], part);
    }
}

}  // namespace

Outbox::Outbox(const Services& services)
    : counters_(services.counters),
      alarm_(services.alarm),
      pools_(services.registry, services.settings.max_message, Access::none) {}

void Outbox::allocate_buffer(Fragment& fragment, std::size_t size) noexcept {
    fragment.buffer = pools_.take(size);
    if (fragment.buffer != nullptr) {
        fragment.data = fragment.buffer->data;
    } else {
        fragment.overflow.resize(size);
        fragment.data = fragment.overflow.data();
    }
    fragment.size = size;
    fragment.tail = {};
}

void Outbox::release_buffer(Fragment& fragment) noexcept {
    if (fragment.buffer != nullptr) {
        cuda_reg::Pool::give(fragment.buffer);
        fragment.buffer = nullptr;
    } else {
        fragment.overflow = std::vector<std::byte>();
    }
}

bool Outbox::write(Fragment& fragment) noexcept {
    const std::size_t size = fragment.size + fragment.tail.size();
    fragment.delivered = write(*fragment.peer, fragment.tag, size, [&](std::byte* room) {
        fill(*fragment.peer, room, {fragment.data, fragment.size}, fragment.tail);
    });
    return fragment.delivered;
}

bool Outbox::write_first(Peer& peer) noexcept {
    Fragment& first = *peer.backlog.front();
    if (peer.ring != nullptr || peer.lost || first.next == nullptr || !tag::is_ours(first.tag)) {
        return write(first);
    }
    return peer.lane.send(peer, first.tag, {first.data, first.size}, first.tail, Haste::queued);
}

void Outbox::hold(Fragment& fragment) noexcept {
    if (fragment.peer->backlog.empty()) {
        blocked_.push_back(fragment.peer);
    }
    fragment.peer->backlog.push(fragment);
    ++counters_.backlogged;
    alarm_.set();
}

bool Outbox::send(Fragment& fragment) noexcept {
    if (fragment.peer->backlog.empty() && write(fragment)) {
        return true;
    }
    hold(fragment);
    return false;
}

bool Outbox::write(Peer& peer, Tag tag, Bytes head, const Payload& body, std::size_t offset,
                   std::size_t size) noexcept {
    return send_now(peer, tag, head.size() + size, [&](std::byte* room) {
        if (body.layout == nullptr) {
            fill(peer, room, head, {body.base + offset, size});
            return;
        }
        if (peer.ring != nullptr && peer.ring->bypasses_caches(size)) {
            pack_and_copy_in(*peer.ring, body, offset, {room + head.size(), size});
        } else {
            body.pack(offset, {room + head.size(), size});
        }
        copy_bytes(room, head);
    });
}

void Outbox::post(Peer& peer, Tag tag, Bytes head, const Payload& body) noexcept {
    if (write(peer, tag, head, body, 0, body.size)) {
        return;
    }
    Fragment& fragment = own_.take();
    allocate_buffer(fragment, head.size() + body.size);
    copy_bytes(fragment.data, head);
    body.pack(0, {fragment.data + head.size(), body.size});
    fragment.peer = &peer;
    fragment.tag = tag;
    hold(fragment);
}

int Outbox::progress() noexcept {
    int moved = 0;
    std::erase_if(blocked_, [&](Peer* peer) {
        while (!peer->backlog.empty() && (write_first(*peer) || peer->lost)) {
            Fragment& fragment = *peer->backlog.pop();
            if (tag::is_ours(fragment.tag)) {
                release_buffer(fragment);
                own_.give(fragment);
            } else {
                sent_.push(fragment);
            }
            ++moved;
        }
        peer->lane.end_bursts();
        return peer->backlog.empty();
    });
    return moved;
}

}  // namespace vrdma
