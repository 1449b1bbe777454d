#include "matching/rendezvous.hpp"

namespace vrdma::matching {

bool Rendezvous::may_read(const Payload& payload, Peer& owner, const Rts& rts) const noexcept {
    const Settings& settings = channel_.settings;
    if (rts.readable == 0 || (payload.on_device && payload.cuda() == nullptr)) {
        return false;
    }
    if (payload.on_device || rts.handle.on_device != 0) {
        return true;
    }
    // Between host buffers of one node, the ring is faster than the bounce buffers of a staged get.
    return payload.data != nullptr && settings.gets &&
           (owner.inbound == nullptr || owner.lane.reaches(owner, rts.handle));
}

void Rendezvous::start(Request& receive, Endpoint& from, const Rts& rts) noexcept {
    const Payload& payload = receive.payload;
    const std::size_t size = receive.status.size;
    if (from.peer.lost) {
        channel_.fail(receive, from.peer);
        return;
    }
    if (size == 0) {
        channel_.post(from.peer, tag::fin, encode(Fin{rts.send, 0}));
        channel_.finish(receive, receive.outcome);
        return;
    }
    Incoming& incoming = incoming_.take() = {};
    incoming.request = &receive;
    incoming.send = rts.send;
    incoming.peer = &from.peer;
    incoming.size = size;
    if (may_read(payload, from.peer, rts)) {
        incoming.remote = rts.address;
        incoming.handle = rts.handle;
        incoming.memory = &channel_.register_buffer(from.peer, payload, size, Access::local_write);
        incoming.local = incoming.memory->base;
        reading_.push(incoming);
        channel_.transport.enqueue(incoming);
    } else {
        from.awaiting.push(incoming);
        ++awaiting_;
        channel_.wake();
        channel_.post(from.peer, tag::cts, encode(Cts{rts.send, size}));
    }
}

void Rendezvous::transferred(Transfer& transfer) noexcept {
    auto& incoming = static_cast<Incoming&>(transfer);
    Request& receive = *incoming.request;
    incoming.unlink();
    channel_.transport.deregister_memory(*incoming.memory);
    channel_.post(*incoming.peer, tag::fin, encode(Fin{incoming.send, 0}));
    channel_.finish(receive, incoming.result == Result::done ? receive.outcome : Outcome::failed);
    incoming_.give(incoming);
}

bool Rendezvous::on_data(Endpoint& from, Bytes data) noexcept {
    Incoming* incoming = from.awaiting.front();
    if (incoming == nullptr) {
        return false;
    }
    channel_.deliver(*incoming->request, incoming->arrived, data);
    incoming->arrived += data.size();
    if (incoming->arrived >= incoming->size) {
        from.peer.lane.counters[TransferPath::pushed].add(incoming->size);
        stop_awaiting(*incoming, incoming->request->outcome);
    }
    return true;
}

void Rendezvous::stop_awaiting(Incoming& incoming, Outcome outcome) noexcept {
    assert(awaiting_ > 0);
    --awaiting_;
    incoming.unlink();
    channel_.finish(*incoming.request, outcome);
    incoming_.give(incoming);
}

void Rendezvous::abandon(Endpoint& endpoint) noexcept {
    while (Incoming* incoming = endpoint.awaiting.front()) {
        channel_.transport.report_loss(endpoint.peer);
        stop_awaiting(*incoming, Outcome::failed);
    }
}

}  // namespace vrdma::matching
