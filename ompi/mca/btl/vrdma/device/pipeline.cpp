#include "device/pipeline.hpp"

namespace vrdma::device {
namespace {

template <typename Message, typename Part>
bool dispatch(Part& part, bool (Part::*handler)(Peer&, const Message&) noexcept, Peer& from,
              Bytes bytes) {
    const auto message = decode<Message>(bytes);
    return message && (part.*handler)(from, *message);
}

}  // namespace

Pipeline::Pipeline(const Services& services, MemoryTable& memories, Outbox& outbox)
    : staging_(services, memories, outbox), source_(staging_), sink_(staging_) {}

void Pipeline::start(Transfer& transfer) noexcept {
    Peer& peer = *transfer.peer;
    transfer.result = Result::pending;
    transfer.report_to = &landed_;
    transfer.pin = transfer.memory->pinned.pin;
    transfer.staged = false;
    if (peer.lost || transfer.size == 0) {
        transfer.finish(peer.lost ? Result::failed : Result::done);
        return;
    }
    const bool reachable = directly_reachable(peer, transfer.handle, transfer.direction);
    if (reachable && directly_usable(peer.lane, *transfer.memory)) {
        peer.lane.start(peer, transfer);
    } else {
        stage(transfer, reachable);
    }
}

void Pipeline::stage(Transfer& transfer, bool direct) noexcept {
    if (transfer.peer->lost) {
        transfer.finish(Result::failed);
        return;
    }
    transfer.staged = true;
    if (transfer.direction == Direction::read) {
        sink_.start(transfer, direct);
        return;
    }
    puts_.emplace(++puts_started_, &transfer);
    staging_.tell(*transfer.peer, tag::pull,
                  Pull{puts_started_, transfer.handle.id, transfer.remote, to_wire(transfer.local),
                       transfer.size, transfer.memory->handle});
}

Transfer* Pipeline::sort_landed() noexcept {
    while (Copy* copy = landed_.pop()) {
        auto& transfer = static_cast<Transfer&>(*copy);
        if (transfer.result == Result::stage) {
            stage(transfer, false);
            continue;
        }
        const bool done = transfer.result == Result::done;
        if (done && !transfer.staged) {
            transfer.peer->lane.counters.direct_bytes += transfer.size;
        }
        if (transfer.answers_put == 0) {
            return &transfer;
        }
        staging_.tell(*transfer.peer, tag::pulled, Pulled{transfer.answers_put, done ? 1U : 0U});
        pulls_.give(transfer);
    }
    return nullptr;
}

bool Pipeline::on_pull(Peer& peer, const Pull& pull) noexcept {
    if (pull.put == 0) {
        return false;
    }
    Memory* memory = staging_.memories.find(pull.target_memory, pull.target_address, pull.size,
                                            Direction::write);
    if (memory == nullptr) {
        staging_.tell(peer, tag::pulled, Pulled{pull.put, 0});
        return true;
    }
    Transfer& transfer = pulls_.take();
    transfer.direction = Direction::read;
    transfer.local = from_wire(pull.target_address);
    transfer.remote = pull.origin_address;
    transfer.handle = pull.origin;
    transfer.size = pull.size;
    transfer.peer = &peer;
    transfer.memory = memory;
    transfer.answers_put = pull.put;
    start(transfer);
    return true;
}

bool Pipeline::on_pulled(Peer& peer, const Pulled& pulled) noexcept {
    const auto put = puts_.find(pulled.put);
    if (put == puts_.end() || put->second->peer != &peer) {
        return false;
    }
    if (pulled.succeeded == 0) {
        staging_.services.listener.fail({"refused", {peer_name(peer.id)}});
    }
    put->second->finish(pulled.succeeded != 0 ? Result::done : Result::failed);
    puts_.erase(put);
    return true;
}

bool Pipeline::receive(Peer& from, Tag tag, Bytes message) noexcept {
    switch (tag) {
        case tag::request:
            return dispatch(source_, &Source::on_request, from, message);
        case tag::credit:
            return dispatch(source_, &Source::on_credit, from, message);
        case tag::ready:
            return dispatch(sink_, &Sink::on_ready, from, message);
        case tag::refusal:
            return dispatch(sink_, &Sink::on_refusal, from, message);
        case tag::pull:
            return dispatch(*this, &Pipeline::on_pull, from, message);
        case tag::pulled:
            return dispatch(*this, &Pipeline::on_pulled, from, message);
        default:
            return false;
    }
}

bool Pipeline::busy_with(Peer& peer) const noexcept {
    return source_.busy_with(peer) || sink_.busy_with(peer);
}

void Pipeline::list_peers(std::vector<Peer*>& peers) const {
    source_.list_peers(peers);
    sink_.list_peers(peers);
    for (const auto& [number, put] : puts_) {
        peers.push_back(put->peer);
    }
}

int Pipeline::progress() noexcept {
    const int steps = source_.progress();
    return steps + sink_.progress();
}

void Pipeline::abandon(Peer& peer) noexcept {
    std::erase_if(puts_, [&](const auto& put) {
        if (put.second->peer == &peer) {
            put.second->finish(Result::failed);
        }
        return put.second->peer == &peer;
    });
}

}  // namespace vrdma::device
