#include "rma/source.hpp"

#include <algorithm>
#include <utility>

namespace vrdma::rma {
namespace {

// Peers that are inside MPI give a buffer back well within this time.
constexpr Millis patience(8);

void shorten(ChunkRequest& request, std::size_t size) {
    request.offset += size;
    request.address += size;
    request.size -= size;
}

}  // namespace

bool Source::on_request(Peer& peer, const ChunkRequest& request) noexcept {
    if (request.size == 0 || request.chunk == 0) {
        return false;
    }
    flows_[&peer].requests.push_back(request);
    return true;
}

bool Source::on_chunk_done(Peer& peer, const ChunkDone& credit) noexcept {
    const auto flow = flows_.find(&peer);
    if (flow == flows_.end()) {
        return false;
    }
    std::list<Loan>& loans = flow->second.loans;
    const auto loan = std::ranges::find_if(loans, [&](const Loan& candidate) {
        return candidate.ready.slot == credit.slot && candidate.filling == nullptr;
    });
    if (loan == loans.end()) {
        return false;
    }
    end(*loan);
    loans.erase(loan);
    return true;
}

void Source::list_peers(std::vector<Peer*>& peers) const {
    for (const auto& [peer, flow] : flows_) {
        peers.push_back(peer);
    }
}

int Source::progress() noexcept {
    int steps = 0;
    for (auto entry = flows_.begin(); entry != flows_.end();) {
        auto& [peer, flow] = *entry;
        steps += advance(*peer, flow);
        entry = flow.requests.empty() && flow.loans.empty() ? flows_.erase(entry) : ++entry;
    }
    return steps;
}

int Source::advance(Peer& peer, Flow& flow) noexcept {
    int steps = 0;
    for (Loan& loan : flow.loans) {
        if (loan.filling != nullptr) {
            const Result filled = staging_.poll(loan.filling);
            if (filled == Result::pending) {
                break;  // a stream finishes its copies in order
            }
            announce(peer, loan, filled);
            ++steps;
        } else if (peer.lost) {
            end(loan);
        }
    }
    if (peer.lost) {
        flow.requests.clear();
    }

    const std::size_t depth = staging_.services.settings.depth;
    for (auto request = flow.requests.begin();
         request != flow.requests.end() && flow.loans.size() < depth;) {
        Memory* memory = staging_.memories.find(request->memory, request->address, request->size,
                                                Direction::read);
        const Result state =
            memory != nullptr ? staging_.memories.poll_kernel_event(*memory) : Result::failed;
        if (state == Result::pending) {
            ++request;  // its kernels need not hold up the others
            continue;
        }
        if (state == Result::failed) {
            staging_.tell(peer, tag::refusal, Refusal{request->fetch, request->size});
            request->size = 0;
        } else if (!stage_chunk(peer, flow, *request, *memory) &&
                   !send_chunk_inline(peer, flow, *request, *memory)) {
            break;
        }
        ++steps;
        if (request->size == 0) {
            request = flow.requests.erase(request);
        }
    }
    flow.loans.remove_if(
        [](const Loan& loan) { return loan.slot == nullptr && loan.device_slots == nullptr; });
    return steps;
}

DeviceSlots* Source::device_slots_for(const ChunkRequest& request, const Memory& memory) noexcept {
    const Services& services = staging_.services;
    if (request.takes_ipc == 0 || memory.device == nullptr || !services.settings.cuda_ipc) {
        return nullptr;
    }
    DeviceSlots& slots =
        device_slots_.try_emplace(memory.device, services, *memory.device).first->second;
    return slots.free.empty() ? nullptr : &slots;
}

void Source::end(Loan& loan) noexcept {
    if (loan.slot != nullptr) {
        staging_.give_slot(loan.slot);
    } else if (loan.device_slots != nullptr) {
        std::exchange(loan.device_slots, nullptr)->free.push_back(from_wire(loan.ready.slot));
    }
}

bool Source::stage_chunk(Peer& peer, Flow& flow, ChunkRequest& request,
                         const Memory& memory) noexcept {
    DeviceSlots* on_device = device_slots_for(request, memory);
    cuda_reg::Buffer* slot =
        on_device == nullptr ? staging_.take_slot(peer.lane.outbound()) : nullptr;
    if (on_device == nullptr && slot == nullptr) {
        return false;
    }
    const std::byte* room = slot != nullptr ? slot->data : on_device->free.back();
    const std::size_t size =
        std::min({request.size, request.chunk,
                  slot != nullptr ? slot->pool->buffer_size() : on_device->size});
    Loan& loan = flow.loans.emplace_back(
        Loan{slot, on_device, nullptr,
             ChunkReady{request.fetch, request.offset, size, to_wire(room),
                        host_handle(slot != nullptr ? slot->pin : nullptr, Access::remote_read)}});
    if (on_device != nullptr) {
        on_device->free.pop_back();
        loan.ready.handle.on_device = 1;
    }
    const Result filled = staging_.copy(
        {memory, request.address, {room, size}, true, on_device != nullptr}, loan.filling);
    if (filled != Result::pending) {
        announce(peer, loan, filled);
    }
    shorten(request, size);
    flow.last_lent = now();
    return true;
}

bool Source::send_chunk_inline(Peer& peer, const Flow& flow, ChunkRequest& request,
                               const Memory& memory) noexcept {
    if (!flow.loans.empty() || now() - flow.last_lent < patience) {
        return false;
    }
    const std::size_t size =
        std::min({request.size, request.chunk, peer.max_message - sizeof(ChunkReady)});
    std::byte* room = Outbox::reserve(peer, sizeof(ChunkReady) + size);
    if (room == nullptr) {
        return false;
    }
    if (staging_.copy_now({memory, request.address, {room + sizeof(ChunkReady), size}, true}) ==
        Result::done) {
        copy_bytes(room, encode(ChunkReady{request.fetch, request.offset, size, 0, {}}));
        Outbox::commit(peer, tag::ready, sizeof(ChunkReady) + size);
    } else {
        copy_bytes(room, encode(Refusal{request.fetch, size}));
        Outbox::commit(peer, tag::refusal, sizeof(Refusal));
    }
    shorten(request, size);
    return true;
}

void Source::announce(Peer& peer, Loan& loan, Result filled) noexcept {
    struct SharedReady {
        ChunkReady ready;
        Share share;
    };
    if (filled != Result::done) {
        staging_.tell(peer, tag::refusal, Refusal{loan.ready.fetch, loan.ready.size});
        end(loan);
    } else if (loan.device_slots != nullptr) {
        staging_.tell(peer, tag::ready, SharedReady{loan.ready, loan.device_slots->share});
    } else {
        staging_.tell(peer, tag::ready, loan.ready);
    }
}

}  // namespace vrdma::rma
