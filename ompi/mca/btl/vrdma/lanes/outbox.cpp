#include "lanes/outbox.hpp"

#include <algorithm>

namespace vrdma {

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

bool Outbox::write(Fragment& fragment, bool is_last) noexcept {
    return fragment.delivered = pass_to_lane(
               *fragment.peer, fragment.tag, {fragment.data, fragment.size},
               Payload::of(fragment.tail),
               !is_last && tag::is_ours(fragment.tag) ? Haste::queued : Haste::at_once);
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
    if (fragment.peer->backlog.empty() && write(fragment, true)) {
        return true;
    }
    hold(fragment);
    return false;
}

void Outbox::hold_copy(Peer& peer, Tag tag, Bytes head, const Payload& body) noexcept {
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
        while (
            !peer->backlog.empty() &&
            (write(*peer->backlog.front(), peer->backlog.front()->next == nullptr) || peer->lost)) {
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
