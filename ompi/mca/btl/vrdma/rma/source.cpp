#include "rma/source.hpp"

#include <algorithm>
#include <utility>

namespace vrdma::rma {
namespace {

// Peers that are at work give a buffer back well within this time.
constexpr Millis patience(8);

void shorten(Cts& cts, std::size_t size) {
    cts.offset += size;
    cts.address += size;
    cts.size -= size;
}

}  // namespace

/// Through a ring, the sink copies one piece out while the source copies the next one in.
std::size_t Source::piece_size(const Peer& peer, std::size_t stream_size) noexcept {
    constexpr std::size_t least = 4096;
    constexpr std::size_t pieces = 4;
    const std::size_t most = peer.max_message - sizeof(Chunk);
    const std::size_t wanted =
        peer.ring != nullptr ? std::max(least, stream_size / pieces + RingLayout::line - 1) : most;
    return std::min(most, wanted) / RingLayout::line * RingLayout::line;
}

bool Source::can_push(Peer& peer, std::size_t size) noexcept {
    if (peer.ring == nullptr || !peer.backlog.empty() || size > Settings::longest_pushed) {
        return false;
    }
    const std::size_t records = size / piece_size(peer, size) + 5;
    return peer.ring->has_room(size + records * RingLayout::line);
}

void Source::push(Peer& peer, const Payload& payload) const noexcept {
    const std::size_t piece = piece_size(peer, payload.size);
    for (std::size_t offset = 0; offset < payload.size; offset += piece) {
        staging_.trace(peer, tag::chunk);
        [[maybe_unused]] const bool has_gone =
            Outbox::write(peer, tag::chunk, encode(Chunk{0, offset}), payload, offset,
                          std::min(piece, payload.size - offset));
        assert(has_gone);
    }
}

void Source::stage_ahead(Peer& peer, const Memory& memory) noexcept {
    if (const auto [entry, is_new] = flows_.try_emplace(&peer); is_new) {
        const std::size_t chunk = staging_.chunk_size(memory.size, peer.lane.outbound());
        entry->second.ahead = Cts{0,           0,     memory.handle.id, to_wire(memory.base),
                                  memory.size, chunk, UINT32_MAX,       Carrier::host_buffers};
        stage_chunks(peer, entry->second);
    }
}

void Source::settle_ahead(Flow& flow, Cts* cts) noexcept {
    if (!flow.ahead) {
        return;
    }
    const Cts ahead = *std::exchange(flow.ahead, std::nullopt);
    const bool suits = cts != nullptr && cts->memory == ahead.memory && cts->offset == 0 &&
                       cts->address == ahead.address - ahead.offset && cts->size >= ahead.offset &&
                       cts->chunk >= ahead.chunk && cts->window >= flow.loans.size();
    for (Loan& loan : flow.loans) {
        assert(loan.stage == Loan::Stage::ahead);
        loan.stage = suits ? Loan::Stage::due : Loan::Stage::over;
        loan.ready.chunk.stream = suits ? cts->stream : 0;
    }
    if (suits) {
        shorten(*cts, ahead.offset);
    }
}

bool Source::on_cts(Peer& peer, const Cts& cts) noexcept {
    if (cts.stream == 0 || cts.size == 0 || cts.chunk == 0 || cts.window == 0) {
        return false;
    }
    Cts rest = cts;
    settle_ahead(flows_[&peer], &rest);
    if (rest.size > 0 && !begin(peer, rest)) {
        unready_.emplace_back(&peer, rest);
    }
    return true;
}

Memory* Source::find_or_refuse(Peer& peer, const Cts& cts) noexcept {
    Memory* memory = staging_.memories.find(cts.memory, cts.address, cts.size, Direction::read);
    if (memory == nullptr || memory->broken) {
        staging_.tell(peer, tag::refusal, Refusal{cts.stream, cts.size});
        return nullptr;
    }
    return memory;
}

bool Source::begin(Peer& peer, const Cts& cts) noexcept {
    Memory* memory = peer.lost ? nullptr : find_or_refuse(peer, cts);
    if (memory == nullptr) {
        return true;
    }
    if (staging_.copier.readiness(*memory) == Result::pending) {
        return false;
    }
    Flow& flow = flows_[&peer];
    settle_ahead(flow, nullptr);
    const bool in_messages = cts.carrier == Carrier::messages && memory->device == nullptr;
    (in_messages ? flow.in_messages : flow.staged).push_back(cts);
    return true;
}

bool Source::on_chunk_done(Peer& peer, const ChunkDone& done) noexcept {
    if (const auto flow = flows_.find(&peer); flow != flows_.end()) {
        for (Loan& loan : flow->second.loans) {
            if (loan.ready.ticket == done.ticket && loan.stage == Loan::Stage::lent) {
                loan.stage = Loan::Stage::over;
                return true;
            }
        }
    }
    return false;
}

void Source::list_peers(std::vector<Peer*>& peers) const {
    for (const auto& [peer, flow] : flows_) {
        peers.push_back(peer);
    }
}

int Source::progress() noexcept {
    int steps = poll_in_turn(
        unready_, [this](const auto& waiting) { return begin(*waiting.first, waiting.second); });
    const bool reclaims = std::exchange(is_short_of_buffers_, false);
    for (auto entry = flows_.begin(); entry != flows_.end();) {
        auto& [peer, flow] = *entry;
        if (reclaims || peer->lost) {
            settle_ahead(flow, nullptr);
        }
        if (peer->lost) {
            flow.in_messages.clear();
            flow.staged.clear();
        }
        steps += tend_loans(*peer, flow);
        steps += send_messages(*peer, flow);
        steps += stage_chunks(*peer, flow);
        const bool is_over =
            flow.in_messages.empty() && flow.staged.empty() && !flow.ahead && flow.loans.empty();
        entry = is_over ? flows_.erase(entry) : ++entry;
    }
    return steps;
}

int Source::send_messages(Peer& peer, Flow& flow) noexcept {
    // Between bursts, what the peer is sending to us gets its turn.
    constexpr int burst = 16;
    int steps = 0;
    for (; steps < burst && !flow.in_messages.empty(); ++steps) {
        Cts& cts = flow.in_messages.front();
        const Memory* memory = find_or_refuse(peer, cts);
        if (memory != nullptr) {
            const std::size_t size = std::min(cts.size, piece_size(peer, cts.offset + cts.size));
            if (!Outbox::write(peer, tag::chunk, encode(Chunk{cts.stream, cts.offset}), *memory,
                               memory->offset_of(cts.address), size)) {
                break;
            }
            staging_.trace(peer, tag::chunk);
            shorten(cts, size);
        }
        if (memory == nullptr || cts.size == 0) {
            flow.in_messages.pop_front();
        }
    }
    return steps;
}

int Source::stage_chunks(Peer& peer, Flow& flow) noexcept {
    const auto has_place = [&](const Cts& cts) {
        return flow.loans.size() <
               std::min<std::size_t>(cts.window, staging_.services.settings.depth);
    };
    int steps = 0;
    for (; !flow.staged.empty() && has_place(flow.staged.front()); ++steps) {
        Cts& cts = flow.staged.front();
        const Memory* memory = find_or_refuse(peer, cts);
        if (memory != nullptr && !lend(peer, flow, cts, *memory) &&
            !enclose(peer, flow, cts, *memory)) {
            break;
        }
        if (memory == nullptr || cts.size == 0) {
            flow.staged.pop_front();
        }
    }
    if (flow.ahead) {
        Cts& cts = *flow.ahead;
        Memory* memory = staging_.memories.find(cts.memory, cts.address, cts.size, Direction::read);
        if (memory == nullptr) {
            settle_ahead(flow, nullptr);
        } else if (staging_.copier.readiness(*memory) == Result::done) {
            while (cts.size > 0 && has_place(cts) && !peer.lane.outbound().exhausted() &&
                   lend(peer, flow, cts, *memory)) {
                ++steps;
            }
        }
    }
    return steps;
}

Source::Loan& Source::add_loan(Flow& flow, Cts& cts, std::size_t size) noexcept {
    Loan& loan = flow.loans.emplace_back();
    loan.ready = {{cts.stream, cts.offset}, ++tickets_, size, 0, {}};
    loan.stage = cts.stream != 0 ? Loan::Stage::due : Loan::Stage::ahead;
    shorten(cts, size);
    return loan;
}

bool Source::lend(Peer& peer, Flow& flow, Cts& cts, const Memory& memory) noexcept {
    DeviceSlots* on_device = nullptr;
    if (cts.carrier == Carrier::any_buffers && memory.device != nullptr &&
        staging_.may_use_ipc(peer)) {
        DeviceSlots& slots =
            device_slots_.try_emplace(memory.device, staging_.services, *memory.device)
                .first->second;
        // A device slot that this peer holds will soon come back. Waiting for it is faster than
        // staging through the host.
        if (slots.are_coming() ||
            (slots.free.empty() && std::ranges::any_of(flow.loans, &Loan::device_slots))) {
            flow.last_lent = now();
            return false;
        }
        on_device = slots.free.empty() ? nullptr : &slots;
    }
    cuda_reg::Buffer* slot =
        on_device == nullptr ? staging_.take_slot(peer.lane.outbound()) : nullptr;
    if (on_device == nullptr && slot == nullptr) {
        is_short_of_buffers_ = true;
        return false;
    }
    const std::size_t offset = memory.offset_of(cts.address);
    const std::size_t room =
        slot != nullptr ? std::min(cts.chunk, slot->pool->buffer_size()) : DeviceSlots::size;
    Loan& loan = add_loan(flow, cts, std::min(cts.size, room));
    loan.slot = slot;
    loan.device_slots = on_device;
    loan.ready.slot = to_wire(slot != nullptr ? slot->data : on_device->take());
    loan.ready.handle = host_handle(slot != nullptr ? slot->pin : nullptr, Access::remote_read);
    loan.ready.handle.on_device = on_device != nullptr ? 1 : 0;
    staging_.copier.copy(memory, offset, {from_wire(loan.ready.slot), loan.ready.size}, true,
                         on_device != nullptr, [&loan](Result result) { loan.filled = result; });
    flow.last_lent = now();
    return true;
}

bool Source::enclose(Peer& peer, Flow& flow, Cts& cts, const Memory& memory) noexcept {
    const auto has_buffer = [](const Loan& loan) { return loan.ready.slot != 0; };
    if (std::ranges::any_of(flow.loans, has_buffer) || now() - flow.last_lent < patience) {
        return false;
    }
    const Cts before = cts;
    const std::size_t offset = memory.offset_of(cts.address);
    Loan& loan =
        add_loan(flow, cts, std::min({cts.size, cts.chunk, peer.max_message - sizeof(ChunkReady)}));
    loan.enclosed.resize(loan.ready.size);
    const auto take = [&loan](Result result, Bytes bytes) {
        copy_bytes(loan.enclosed.data(), bytes);
        loan.filled = result;
    };
    if (memory.device == nullptr) {
        memory.pack(offset, loan.enclosed);
        loan.filled = Result::done;
    } else if (!staging_.copier.read(memory, offset, loan.ready.size, take)) {
        flow.loans.pop_back();
        cts = before;
        return false;
    }
    return true;
}

int Source::tend_loans(Peer& peer, Flow& flow) noexcept {
    int steps = 0;
    flow.loans.remove_if([&](Loan& loan) {
        if (loan.filled == Result::pending) {
            return false;
        }
        if (loan.stage == Loan::Stage::due && loan.filled == Result::done) {
            staging_.tell(peer, tag::chunk_ready, loan.ready,
                          loan.device_slots != nullptr ? encode(loan.device_slots->share)
                                                       : Bytes(loan.enclosed));
            loan.stage = Loan::Stage::lent;
            ++steps;
        } else if (loan.stage == Loan::Stage::due) {
            staging_.tell(peer, tag::refusal, Refusal{loan.ready.chunk.stream, loan.ready.size});
            loan.stage = Loan::Stage::over;
        }
        if (loan.stage != Loan::Stage::over && (loan.stage != Loan::Stage::lent || !peer.lost)) {
            return false;
        }
        if (loan.slot != nullptr) {
            staging_.give_slot(loan.slot);
        } else if (loan.device_slots != nullptr) {
            loan.device_slots->free.push_back(from_wire(loan.ready.slot));
        }
        return true;
    });
    return steps;
}

}  // namespace vrdma::rma
