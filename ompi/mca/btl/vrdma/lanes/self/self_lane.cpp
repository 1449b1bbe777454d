#include "lanes/self/self_lane.hpp"

namespace vrdma {
namespace {

// Small enough to stay in the cache. A full ring only means that the next progress call comes
// first.
constexpr std::size_t ring_size = std::size_t{32} << 10U;

}  // namespace

SelfLane::SelfLane(const Services& services)
    : Lane("self", services.counters.self, {.needs_registration = false, .is_local = true}),
      listener_(services.listener),
      me_(*this, services.me),
      memory_(services.registry, RingLayout::footprint(ring_size, services.settings.max_message),
              Access::none),
      writer_(memory_.data(), ring_size, control_),
      reader_(memory_.data(), ring_size, control_, services.settings.max_message),
      buffers_(services.registry,
               services.arena.cut(services.settings.chunk_size, services.settings.local_slots(),
                                  Access::none)) {
    me_.port.send_through(&writer_);
    me_.port.receive_through(&reader_);
}

std::byte* SelfLane::reserve(Peer& /*peer*/, std::size_t size) noexcept {
    return writer_.reserve(size);
}

void SelfLane::commit(Peer& /*peer*/, Tag tag, std::size_t size) noexcept {
    writer_.commit(tag, size);
}

void SelfLane::start(Peer& /*peer*/, Copy& copy) noexcept {
    if (copy.direction == Direction::read) {
        std::memmove(copy.local, from_wire(copy.remote), copy.size);
    } else {
        std::memmove(from_wire(copy.remote), copy.local, copy.size);
    }
    copy.finish(Result::done);
}

const std::byte* SelfLane::view(Peer& /*peer*/, std::uint64_t address,
                                std::size_t /*size*/) noexcept {
    return from_wire(address);
}

void SelfLane::deliver_next(Peer& /*peer*/) noexcept {
    reader_.read([this](RingMessage record) { listener_.receive(me_, record.tag, record.bytes); });
}

int SelfLane::deliver() noexcept {
    // Take only the messages that are there now, because handling one may send another.
    int count = 0;
    for (const std::uint64_t end = writer_.position(); reader_.position() < end; ++count) {
        deliver_next(me_);
    }
    return count;
}

}  // namespace vrdma
