#include "matching/rendezvous.hpp"

namespace vrdma::matching {

void Rendezvous::write_to_device(Request& receive, Bytes data, Debt debt) noexcept {
    channel_.transport.copier().write(
        receive.payload, 0, data,
        [this, &receive, debt](Result result) { end(receive, result, debt); });
}

bool Rendezvous::deliver_after_kernels(Request& receive, Bytes data, Debt debt) noexcept {
    return receive.status.size > 0 &&
           channel_.transport.copier().write_after_kernels(
               receive.payload, data.first(receive.status.size),
               [this, &receive, debt](Result result) { end(receive, result, debt); });
}

bool Rendezvous::may_read(const Payload& payload, Peer& owner, const Rts& rts) const noexcept {
    if (rts.offering != Offering::readable) {
        return false;
    }
    if (payload.device != nullptr || rts.handle.on_device != 0) {
        return true;
    }
    // Between host buffers of one node, the ring is faster than the bounce buffers of a staged get.
    return payload.layout == nullptr && channel_.settings.gets &&
           (!owner.lane.traits.is_local || owner.lane.reaches(owner, rts.handle));
}

Incoming& Rendezvous::fetch(Payload& payload, std::size_t size, Peer& owner, const Rts& rts,
                            bool may_wait) noexcept {
    const ProtocolFace transport = channel_.transport;
    const bool reads = size == 0 || may_read(payload, owner, rts);
    Payload wanted = payload;
    wanted.size = size;
    payload.kernels = nullptr;

    Incoming& incoming = incoming_.take() = {};
    incoming.protocol = &channel_.protocol;
    incoming.send = rts.send;
    incoming.peer = &owner;
    incoming.size = size;
    incoming.remote = rts.address;
    incoming.handle = rts.handle;
    incoming.memory = &transport.register_payload(&owner, wanted, Access::local_write, reads);
    incoming.local = wanted.base;
    under_way_.push(incoming);
    if (!reads) {
        transport.pipeline().ask_for(incoming);
    } else if (may_wait && owner.lane.traits.is_local && size > channel_.settings.chunk_size) {
        transport.pipeline().start_later(incoming);
    } else {
        transport.pipeline().start(incoming);
    }
    return incoming;
}

void Rendezvous::start(Request& receive, const Rts& rts, Debt debt, bool may_wait) noexcept {
    Incoming& incoming = fetch(receive.payload, receive.status.size, debt.to->peer, rts, may_wait);
    incoming.request = &receive;
    incoming.debt = debt;
}

void Rendezvous::prefetch(Endpoint& from, Announcement& announcement) noexcept {
    Prefetch& prefetch = prefetches_.emplace_front();
    prefetch.place = prefetches_.begin();
    prefetch.size = announcement.rts.size;
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    prefetch.data = std::make_unique_for_overwrite<std::byte[]>(prefetch.size);
    announcement.prefetch = &prefetch;
    channel_.count_unmatched(static_cast<std::int64_t>(prefetch.size));
    Payload heap{prefetch.data.get(), prefetch.size};
    fetch(heap, heap.size, from.peer, announcement.rts, false).prefetch = &prefetch;
}

void Rendezvous::hand_over(Prefetch& prefetch, Request* receive, Debt debt) noexcept {
    prefetch.receive = receive;
    prefetch.debt = debt;
    if (prefetch.result != Result::pending) {
        end(prefetch);
    }
}

void Rendezvous::end(Prefetch& prefetch) noexcept {
    Request* receive = *prefetch.receive;
    if (receive == nullptr) {
        credits_.give_back(*prefetch.debt.to, prefetch.debt.credit);
    } else if (prefetch.result == Result::done) {
        deliver(*receive, {prefetch.data.get(), prefetch.size}, prefetch.debt);
    } else {
        end(*receive, prefetch.result, prefetch.debt);
    }
    channel_.count_unmatched(-static_cast<std::int64_t>(prefetch.size));
    prefetches_.erase(prefetch.place);
}

void Rendezvous::transferred(Transfer& transfer) noexcept {
    auto& incoming = static_cast<Incoming&>(transfer);
    incoming.unlink();
    channel_.transport.deregister_memory(*incoming.memory);
    if (incoming.send != 0) {
        channel_.post(*incoming.peer, tag::fin, encode(Fin{incoming.send, 0}));
    }
    if (incoming.request != nullptr) {
        end(*incoming.request, incoming.result, incoming.debt);
    } else {
        incoming.prefetch->result = incoming.result;
        if (incoming.prefetch->receive) {
            end(*incoming.prefetch);
        }
    }
    incoming_.give(incoming);
}

}  // namespace vrdma::matching
