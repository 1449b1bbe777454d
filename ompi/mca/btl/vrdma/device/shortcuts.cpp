#include "device/shortcuts.hpp"

#include <algorithm>

#include "device/grants.hpp"

namespace vrdma::device {

void Shortcuts::prepare(Memory& memory, bool for_node, Lane* verbs) noexcept {
    const Services& services = staging_.services;
    const bool for_ipc = for_node && services.settings.cuda_ipc;
    const bool for_gdr = verbs != nullptr && services.settings.cuda_gdr;
    if (!for_ipc && !for_gdr) {
        return;
    }
    const cuda_reg::Allocation allocation = services.registry.gpu()->allocation_at(memory.base);
    if (!allocation.holds(to_wire(memory.base), memory.size)) {
        if (for_gdr) {
            services.listener.fall_back(
                "GPUDirect RDMA: a buffer is not from cudaMalloc, but from a pool, mapped or "
                "managed");
        }
        return;
    }
    memory.handle.allocation = for_ipc ? allocation.id : 0;
    if (for_gdr) {
        gdr.pin(*verbs, memory, allocation);
    }
}

std::optional<Way> Shortcuts::way_for(const Transfer& transfer) const noexcept {
    const Memory& mine = *transfer.memory;
    const Handle& theirs = transfer.handle;
    const bool reads = transfer.direction == Direction::read;
    if (mine.layout != nullptr || !permits(theirs.access, transfer.direction) ||
        (theirs.on_device != 0 && !reads)) {
        return std::nullopt;
    }
    if (transfer.peer->lane.needs_keys) {
        const bool pinned = mine.device_pin || mine.pinned.pin != nullptr;
        return pinned && theirs.has_keys != 0 ? std::optional(Way::gdr) : std::nullopt;
    }
    return staging_.services.settings.cuda_ipc && reads && mine.device != nullptr &&
                   theirs.allocation != 0
               ? std::optional(Way::ipc)
               : std::nullopt;
}

bool Shortcuts::start(Transfer& transfer) noexcept {
    const std::optional<Way> way = way_for(transfer);
    if (!way) {
        return false;
    }
    transfer.way = *way;
    Peer& peer = *transfer.peer;
    const Handle& theirs = transfer.handle;
    Trip& trip = trips_.emplace_back();
    trip.transfer = &transfer;
    const bool imports = is_neighbour(peer, staging_.services);
    if (imports) {
        ++staging_.services.counters.ipc_cache.lookups;
        trip.import = ipc.find(peer, *transfer.memory->device, theirs.allocation);
    }
    if ((imports && !trip.import) || (theirs.on_device != 0 && theirs.settled == 0)) {
        trip.stage = Trip::Stage::inquiring;
        trip.inquiry = ++inquiries_made_;
        staging_.tell(peer, tag::inquiry,
                      Inquiry{trip.inquiry, theirs.id, transfer.remote, transfer.size});
    } else if (step(trip)) {
        trips_.pop_back();
    }
    return true;
}

bool Shortcuts::on_grant(Peer& peer, const Grant& grant) noexcept {
    const auto trip = std::ranges::find_if(trips_, [&](const Trip& candidate) {
        return candidate.stage == Trip::Stage::inquiring && candidate.inquiry == grant.number &&
               candidate.transfer->peer == &peer;
    });
    if (trip == trips_.end()) {
        return false;
    }
    Transfer& transfer = *trip->transfer;
    if (grant.granted == 0) {
        trips_.erase(trip);
        transfer.finish(Result::stage);
        return true;
    }
    if (is_neighbour(peer, staging_.services) && !trip->import) {
        trip->import = ipc.open(peer, *transfer.memory->device, grant.share);
    }
    trip->stage = Trip::Stage::own_kernels;
    return true;
}

void Shortcuts::list_peers(std::vector<Peer*>& peers) const {
    for (const Trip& trip : trips_) {
        if (trip.stage == Trip::Stage::inquiring) {
            peers.push_back(trip.transfer->peer);
        }
    }
}

int Shortcuts::progress() noexcept {
    return static_cast<int>(trips_.remove_if([this](Trip& trip) { return step(trip); }));
}

bool Shortcuts::step(Trip& trip) noexcept {
    const Result result = advance(trip);
    if (result != Result::pending) {
        trip.transfer->finish(result);
    }
    return result != Result::pending;
}

Result Shortcuts::advance(Trip& trip) noexcept {
    const Transfer& transfer = *trip.transfer;
    if (trip.stage == Trip::Stage::copying) {
        return staging_.poll(trip.event);
    }
    if (trip.stage == Trip::Stage::on_wire) {
        return land(trip);
    }
    if (transfer.peer->lost) {
        return Result::failed;
    }
    const Result state = trip.stage == Trip::Stage::inquiring
                             ? Result::pending
                             : staging_.memories.settled(*transfer.memory);
    return state == Result::done ? launch(trip) : state;
}

Result Shortcuts::launch(Trip& trip) noexcept {
    const Transfer& transfer = *trip.transfer;
    const Memory& mine = *transfer.memory;
    if (transfer.way == Way::gdr) {
        trip.wire = static_cast<const Copy&>(transfer);
        trip.wire.report_to = nullptr;
        if (mine.device_pin) {
            trip.wire.pin = &mine.device_pin->pin;
            trip.wire.on_device = true;
            trip.wire.far_rails = mine.device_pin->far_rails;
        }
        trip.stage = Trip::Stage::on_wire;
        transfer.peer->lane.start(*transfer.peer, trip.wire);
        return Result::pending;
    }
    const std::byte* from = trip.import ? trip.import->view(transfer.remote, transfer.size)
                                        : from_wire(transfer.remote);
    if (from == nullptr) {
        return Result::stage;
    }
    cuda_reg::Gpu& gpu = *staging_.services.registry.gpu();
    const cuda_reg::Rows whole{transfer.local, from, transfer.size};
    trip.event = gpu.copy(*mine.device, cuda_reg::Gpu::Toward::other_device, {&whole, 1});
    if (trip.event == nullptr) {
        staging_.services.listener.fall_back("CUDA IPC: " + gpu.last_failure());
        return Result::stage;
    }
    trip.stage = Trip::Stage::copying;
    return Result::pending;
}

Result Shortcuts::land(const Trip& trip) noexcept {
    const Transfer& transfer = *trip.transfer;
    cuda_reg::GpuContext* written =
        transfer.direction == Direction::read ? transfer.memory->device : nullptr;
    if (trip.wire.result == Result::stage) {
        staging_.services.listener.fall_back(
            "GPUDirect RDMA: no working rail is near both GPUs, or the port refused the access");
    } else if (trip.wire.result == Result::done && written != nullptr &&
               !staging_.services.registry.gpu()->flush(*written)) {
        return staging_.report_driver();
    }
    return trip.wire.result;
}

}  // namespace vrdma::device
