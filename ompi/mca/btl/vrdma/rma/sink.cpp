#include "rma/sink.hpp"

#include <utility>

#include "rma/cuda/grants.hpp"

namespace vrdma::rma {
namespace {

// Below this, the fixed cost of a piece outweighs the overlap that it buys.
constexpr std::size_t smallest_piece = std::size_t{64} << 10U;

/// A transfer of only a chunk or two is cut finer, so that its stages overlap too.
std::size_t piece_size(const Transfer& transfer, std::size_t depth) {
    const std::size_t share = cuda_reg::whole_pages((transfer.size + depth - 1) / depth);
    return std::min(transfer.peer->lane.inbound().buffer_size(), std::max(share, smallest_piece));
}

}  // namespace

void Sink::start(Transfer& transfer, bool direct) noexcept {
    const Services& services = staging_.services;
    Fetch fetch{++fetches_started_, &transfer, piece_size(transfer, services.settings.depth),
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

bool Sink::on_ready(Peer& peer, Bytes message) noexcept {
    const auto ready = decode_front<Ready>(message);
    Fetch* fetch = ready ? find(peer, ready->fetch) : nullptr;
    if (fetch == nullptr || ready->size == 0 ||
        ready->size > std::min(fetch->awaited, fetch->piece_size) ||
        ready->offset > fetch->transfer->size - ready->size) {
        return false;
    }
    const Bytes enclosed = message.subspan(sizeof(Ready));
    const auto share = ready->handle.on_device != 0 ? decode<Share>(enclosed) : std::nullopt;
    if (ready->handle.on_device != 0 ? !share || fetch->transfer->memory->device == nullptr
                                     : !enclosed.empty() && enclosed.size() != ready->size) {
        return false;
    }
    fetch->awaited -= ready->size;
    const Transfer& transfer = *fetch->transfer;
    if (enclosed.empty() || share) {
        add_piece(flows_[&peer], *fetch, ready->offset, ready->size, ready->slot, ready->handle,
                  true);
        if (share) {
            flows_[&peer].pieces.back().import = ipc_.open(peer, *transfer.memory->device, *share);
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
        for (Piece& piece : flow.pieces) {
            step(*peer, flow, piece);
        }
        finished += flow.pieces.remove_if(
            [](const Piece& piece) { return piece.stage == Piece::Stage::finished; });
        if (peer->lost && flow.pieces.empty()) {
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
        const Result state = staging_.memories.poll_fence(*transfer.memory);
        if (state == Result::pending) {
            ++entry;
            continue;
        }
        while (state == Result::done && fetch.direct && fetch.planned < transfer.size) {
            if (flow.pieces.size() >= depth) {
                return;
            }
            const std::size_t size = std::min(fetch.piece_size, transfer.size - fetch.planned);
            add_piece(flow, fetch, fetch.planned, size, transfer.remote + fetch.planned,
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
                  Request{fetch.number, offset, transfer.handle.id, transfer.remote + offset, size,
                          fetch.piece_size, fetch.takes_ipc ? 1U : 0U});
}

void Sink::add_piece(Flow& flow, Fetch& fetch, std::size_t offset, std::size_t size,
                     std::uint64_t address, const Handle& handle, bool borrowed) {
    Copy wire;
    wire.remote = address;
    wire.handle = handle;
    wire.size = size;
    wire.chunk = size < fetch.transfer->size;
    flow.pieces.push_back({&fetch, offset, wire, borrowed});
}

void Sink::step(Peer& peer, Flow& flow, Piece& piece) noexcept {
    if (piece.stage == Piece::Stage::to_device) {
        const Result result = staging_.poll(piece.event);
        if (result != Result::pending) {
            finish(peer, flow, piece, result);
        }
    }
    if (piece.stage == Piece::Stage::waiting) {
        piece.import ? launch_from_device(peer, flow, piece) : launch(peer, flow, piece);
    }
    if (piece.stage == Piece::Stage::on_wire && piece.wire.result != Result::pending) {
        land(peer, flow, piece);
    }
}

void Sink::launch(Peer& peer, Flow& flow, Piece& piece) noexcept {
    const Transfer& transfer = *piece.fetch->transfer;
    const std::byte* shared =
        piece.borrowed ? peer.lane.view(peer, piece.wire.remote, piece.wire.size) : nullptr;
    if (peer.lost) {
        finish(peer, flow, piece, Result::failed);
        return;
    }
    if (shared != nullptr) {
        place(peer, flow, piece, shared);
        return;
    }
    if (directly_usable(peer.lane, *transfer.memory)) {
        piece.wire.local = transfer.local + piece.offset;
        piece.wire.pin = transfer.memory->pinned.pin;
    } else {
        if (flow.slots < staging_.services.settings.depth) {
            piece.slot = staging_.take_slot(peer.lane.inbound());
        }
        if (piece.slot == nullptr) {
            return;
        }
        ++flow.slots;
        piece.wire.local = piece.slot->data;
        piece.wire.pin = piece.slot->pin;
    }
    piece.stage = Piece::Stage::on_wire;
    peer.lane.start(peer, piece.wire);
}

void Sink::launch_from_device(Peer& peer, Flow& flow, Piece& piece) noexcept {
    if (const std::byte* from = piece.import->view(piece.wire.remote, piece.wire.size)) {
        piece.fetch->transfer->way = Way::ipc;
        place(peer, flow, piece, from);
        return;
    }
    piece.fetch->takes_ipc = false;
    ask(*piece.fetch, piece.offset, std::exchange(piece.wire.size, 0));
    finish(peer, flow, piece, Result::done);  // of no bytes
}

void Sink::land(Peer& peer, Flow& flow, Piece& piece) noexcept {
    Result result = piece.wire.result;
    if (result == Result::stage && !piece.borrowed) {
        piece.fetch->direct = false;
        ask(*piece.fetch, piece.offset, std::exchange(piece.wire.size, 0));
        result = Result::done;  // of no bytes
    } else if (result == Result::stage) {
        staging_.services.listener.fail({"refused", {}, peer.id});
        result = Result::failed;
    } else if (result == Result::done && piece.slot != nullptr) {
        repay(peer, piece);
        place(peer, flow, piece, piece.slot->data);
        return;
    }
    finish(peer, flow, piece, result);
}

void Sink::place(Peer& peer, Flow& flow, Piece& piece, const std::byte* from) noexcept {
    const Transfer& transfer = *piece.fetch->transfer;
    piece.stage = Piece::Stage::to_device;
    const Result result = staging_.copy({*transfer.memory,
                                         to_wire(transfer.local) + piece.offset,
                                         {from, piece.wire.size},
                                         false,
                                         piece.import != nullptr},
                                        piece.event);
    if (result != Result::pending) {
        finish(peer, flow, piece, result);
    }
}

void Sink::repay(Peer& peer, Piece& piece) noexcept {
    if (std::exchange(piece.borrowed, false)) {
        staging_.tell(peer, tag::credit, Credit{piece.wire.remote});
    }
}

void Sink::finish(Peer& peer, Flow& flow, Piece& piece, Result result) noexcept {
    repay(peer, piece);
    if (piece.slot != nullptr) {
        staging_.give_slot(piece.slot);
        --flow.slots;
    }
    piece.stage = Piece::Stage::finished;
    count(flow, *piece.fetch, piece.wire.size, result);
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
