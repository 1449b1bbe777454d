#include "rma/sink.hpp"

#include <utility>

#include "cuda_reg/round_up.hpp"
#include "rma/cuda/grants.hpp"

namespace vrdma::rma {
namespace {

// Below this, the fixed cost of a chunk outweighs the overlap that it buys.
constexpr std::size_t smallest_piece = std::size_t{64} << 10U;
constexpr std::size_t piece_unit = 4096;

/// A transfer of only a chunk or two is cut finer, so that its stages overlap too.
std::size_t chunk_size(const Transfer& transfer, std::size_t depth) {
    const std::size_t share = cuda_reg::round_up((transfer.size + depth - 1) / depth, piece_unit);
    return std::min(transfer.peer->lane.inbound().buffer_size(), std::max(share, smallest_piece));
}

}  // namespace

void Sink::start(Transfer& transfer, bool direct) noexcept {
    const Services& services = staging_.services;
    Fetch fetch{++fetches_started_, &transfer, chunk_size(transfer, services.settings.depth),
                direct};
    fetch.takes_ipc = services.settings.cuda_ipc && transfer.memory->device != nullptr &&
                      is_local_peer(*transfer.peer, services);
    Flow& flow = flows_[transfer.peer];
    flow.unplanned.push_back(&flow.fetches.emplace(fetch.number, fetch).first->second);
    plan(*transfer.peer, flow);  // so that the owner is at work before we are called again
}

Sink::Fetch* Sink::find(Peer& peer, std::uint64_t number) noexcept {
    const auto flow = flows_.find(&peer);
    if (flow == flows_.end()) {
        return nullptr;
    }
    const auto fetch = flow->second.fetches.find(number);
    return fetch != flow->second.fetches.end() ? &fetch->second : nullptr;
}

bool Sink::on_chunk_ready(Peer& peer, Bytes message) noexcept {
    const auto ready = decode_front<ChunkReady>(message);
    Fetch* fetch = ready ? find(peer, ready->fetch) : nullptr;
    if (fetch == nullptr || ready->size == 0 ||
        ready->size > std::min(fetch->awaited, fetch->chunk_size) ||
        ready->offset > fetch->transfer->size - ready->size) {
        return false;
    }
    const Bytes enclosed = message.subspan(sizeof(ChunkReady));
    const auto share = ready->handle.on_device != 0 ? decode<Share>(enclosed) : std::nullopt;
    if (ready->handle.on_device != 0 ? !share || fetch->transfer->memory->device == nullptr
                                     : !enclosed.empty() && enclosed.size() != ready->size) {
        return false;
    }
    fetch->awaited -= ready->size;
    const Transfer& transfer = *fetch->transfer;
    if (enclosed.empty() || share) {
        add_chunk(flows_[&peer], *fetch, ready->offset, ready->size, ready->slot, ready->handle,
                  true);
        if (share) {
            flows_[&peer].chunks.back().import = ipc_.open(peer, *transfer.memory->device, *share);
        }
    } else {
        count(flows_[&peer], *fetch, ready->size,
              staging_.copy_now(
                  {*transfer.memory, to_wire(transfer.local) + ready->offset, enclosed, false}));
    }
    return true;
}

bool Sink::on_refusal(Peer& peer, const Refusal& refusal) noexcept {
    Fetch* fetch = find(peer, refusal.fetch);
    if (fetch == nullptr || refusal.size == 0 || refusal.size > fetch->awaited) {
        return false;
    }
    fetch->awaited -= refusal.size;
    staging_.services.listener.fail({"refused", {}, peer.id});
    count(flows_[&peer], *fetch, refusal.size, Result::failed);
    return true;
}

void Sink::list_peers(std::vector<Peer*>& peers) const {
    for (const auto& [peer, flow] : flows_) {
        peers.push_back(peer);
    }
}

int Sink::progress() noexcept {
    std::size_t finished = 0;
    for (auto entry = flows_.begin(); entry != flows_.end();) {
        auto& [peer, flow] = *entry;
        plan(*peer, flow);
        for (Chunk& chunk : flow.chunks) {
            step(*peer, flow, chunk);
        }
        finished += flow.chunks.remove_if(
            [](const Chunk& chunk) { return chunk.stage == Chunk::Stage::finished; });
        if (peer->lost && flow.chunks.empty()) {
            abandon(flow);
        }
        entry = flow.fetches.empty() ? flows_.erase(entry) : ++entry;
    }
    return static_cast<int>(finished);
}

void Sink::plan(Peer& peer, Flow& flow) noexcept {
    const std::size_t depth = staging_.services.settings.depth;
    for (auto entry = flow.unplanned.begin(); entry != flow.unplanned.end() && !peer.lost;) {
        Fetch& fetch = **entry;
        const Transfer& transfer = *fetch.transfer;
        const Result state = staging_.memories.poll_kernel_event(*transfer.memory);
        if (state == Result::pending) {
            ++entry;
            continue;
        }
        while (state == Result::done && fetch.direct && fetch.planned < transfer.size) {
            if (flow.chunks.size() >= depth) {
                return;
            }
            const std::size_t size = std::min(fetch.chunk_size, transfer.size - fetch.planned);
            add_chunk(flow, fetch, fetch.planned, size, transfer.remote + fetch.planned,
                      transfer.handle, false);
            fetch.planned += size;
        }
        entry = flow.unplanned.erase(entry);
        const std::size_t offset = std::exchange(fetch.planned, transfer.size);
        if (state == Result::failed) {
            count(flow, fetch, transfer.size - offset, Result::failed);
        } else if (offset < transfer.size) {
            ask(fetch, offset, transfer.size - offset);
        }
    }
}

void Sink::ask(Fetch& fetch, std::size_t offset, std::size_t size) noexcept {
    const Transfer& transfer = *fetch.transfer;
    fetch.awaited += size;
    staging_.tell(*transfer.peer, tag::request,
                  ChunkRequest{fetch.number, offset, transfer.handle.id, transfer.remote + offset,
                               size, fetch.chunk_size, fetch.takes_ipc ? 1U : 0U});
}

void Sink::add_chunk(Flow& flow, Fetch& fetch, std::size_t offset, std::size_t size,
                     std::uint64_t address, const Handle& handle, bool borrowed) {
    Copy wire;
    wire.remote = address;
    wire.handle = handle;
    wire.size = size;
    wire.chunk = size < fetch.transfer->size;
    flow.chunks.push_back({&fetch, offset, wire, borrowed});
}

void Sink::step(Peer& peer, Flow& flow, Chunk& chunk) noexcept {
    if (chunk.stage == Chunk::Stage::to_device) {
        const Result result = staging_.poll(chunk.event);
        if (result != Result::pending) {
            finish(peer, flow, chunk, result);
        }
    }
    if (chunk.stage == Chunk::Stage::waiting) {
        chunk.import ? start_device_read(peer, flow, chunk) : start_read(peer, flow, chunk);
    }
    if (chunk.stage == Chunk::Stage::on_wire && chunk.wire.result != Result::pending) {
        on_read_done(peer, flow, chunk);
    }
}

void Sink::start_read(Peer& peer, Flow& flow, Chunk& chunk) noexcept {
    const Transfer& transfer = *chunk.fetch->transfer;
    const std::byte* shared =
        chunk.borrowed ? peer.lane.view(peer, chunk.wire.remote, chunk.wire.size) : nullptr;
    if (peer.lost) {
        finish(peer, flow, chunk, Result::failed);
        return;
    }
    if (shared != nullptr) {
        copy_out(peer, flow, chunk, shared);
        return;
    }
    if (directly_usable(peer.lane, *transfer.memory)) {
        chunk.wire.local = transfer.local + chunk.offset;
        chunk.wire.pin = transfer.memory->pinned.pin;
    } else {
        if (flow.slots < staging_.services.settings.depth) {
            chunk.slot = staging_.take_slot(peer.lane.inbound());
        }
        if (chunk.slot == nullptr) {
            return;
        }
        ++flow.slots;
        chunk.wire.local = chunk.slot->data;
        chunk.wire.pin = chunk.slot->pin;
    }
    chunk.stage = Chunk::Stage::on_wire;
    peer.lane.start(peer, chunk.wire);
}

void Sink::start_device_read(Peer& peer, Flow& flow, Chunk& chunk) noexcept {
    if (const std::byte* from = chunk.import->view(chunk.wire.remote, chunk.wire.size)) {
        chunk.fetch->transfer->way = TransferPath::ipc;
        copy_out(peer, flow, chunk, from);
        return;
    }
    chunk.fetch->takes_ipc = false;
    ask(*chunk.fetch, chunk.offset, std::exchange(chunk.wire.size, 0));
    finish(peer, flow, chunk, Result::done);  // with size 0, as it was asked for again
}

void Sink::on_read_done(Peer& peer, Flow& flow, Chunk& chunk) noexcept {
    Result result = chunk.wire.result;
    if (result == Result::needs_staging && !chunk.borrowed) {
        chunk.fetch->direct = false;
        ask(*chunk.fetch, chunk.offset, std::exchange(chunk.wire.size, 0));
        result = Result::done;  // with size 0, as it was asked for again
    } else if (result == Result::needs_staging) {
        staging_.services.listener.fail({"refused", {}, peer.id});
        result = Result::failed;
    } else if (result == Result::done && chunk.slot != nullptr) {
        return_bounce_buffer(peer, chunk);
        copy_out(peer, flow, chunk, chunk.slot->data);
        return;
    }
    finish(peer, flow, chunk, result);
}

void Sink::copy_out(Peer& peer, Flow& flow, Chunk& chunk, const std::byte* from) noexcept {
    const Transfer& transfer = *chunk.fetch->transfer;
    chunk.stage = Chunk::Stage::to_device;
    const Result result = staging_.copy({*transfer.memory,
                                         to_wire(transfer.local) + chunk.offset,
                                         {from, chunk.wire.size},
                                         false,
                                         chunk.import != nullptr},
                                        chunk.event);
    if (result != Result::pending) {
        finish(peer, flow, chunk, result);
    }
}

void Sink::return_bounce_buffer(Peer& peer, Chunk& chunk) noexcept {
    if (std::exchange(chunk.borrowed, false)) {
        staging_.tell(peer, tag::credit, ChunkDone{chunk.wire.remote});
    }
}

void Sink::finish(Peer& peer, Flow& flow, Chunk& chunk, Result result) noexcept {
    return_bounce_buffer(peer, chunk);
    if (chunk.slot != nullptr) {
        staging_.give_slot(chunk.slot);
        --flow.slots;
    }
    chunk.stage = Chunk::Stage::finished;
    count(flow, *chunk.fetch, chunk.wire.size, result);
}

void Sink::count(Flow& flow, Fetch& fetch, std::size_t size, Result result) noexcept {
    fetch.failed = fetch.failed || result != Result::done;
    fetch.counted += size;
    if (fetch.counted == fetch.transfer->size) {
        fetch.transfer->finish(fetch.failed ? Result::failed : Result::done);
        flow.fetches.erase(std::uint64_t{fetch.number});
    }
}

void Sink::abandon(Flow& flow) noexcept {
    for (auto& [number, fetch] : flow.fetches) {
        fetch.transfer->finish(Result::failed);
    }
    flow.unplanned.clear();
    flow.fetches.clear();
}

}  // namespace vrdma::rma
