#include "device/grants.hpp"

namespace vrdma::device {
namespace {

// So that a sweep stays short. What drops off is closed when the peer's own cache is full.
constexpr std::size_t most_watched = 256;

}  // namespace

bool Grants::on_inquiry(Peer& peer, const Inquiry& inquiry) noexcept {
    if (!answer(peer, inquiry)) {
        inquiries_.emplace_back(&peer, inquiry);
    }
    return true;
}

int Grants::progress() noexcept {
    return static_cast<int>(inquiries_.remove_if([this](const auto& waiting) {
        return waiting.first->lost || answer(*waiting.first, waiting.second);
    }));
}

bool Grants::answer(Peer& peer, const Inquiry& inquiry) noexcept {
    Memory* memory =
        staging_.memories.find(inquiry.memory, inquiry.address, inquiry.size, Direction::read);
    const Result state = memory != nullptr ? staging_.memories.settled(*memory) : Result::failed;
    if (state == Result::pending) {
        return false;
    }
    Grant grant{inquiry.number, 0, {}, {}};
    if (state == Result::done &&
        (!is_neighbour(peer, staging_.services) || share(peer, *memory, grant))) {
        grant.granted = 1;
    }
    staging_.tell(peer, tag::grant, grant);
    return true;
}

bool Grants::share(Peer& peer, const Memory& memory, Grant& grant) noexcept {
    if (memory.handle.allocation == 0) {
        return false;
    }
    cuda_reg::Gpu& gpu = *staging_.services.registry.gpu();
    grant.allocation = gpu.allocation_at(memory.base);
    const auto handle = gpu.share(*memory.device, grant.allocation);
    if (!handle) {
        staging_.services.listener.fall_back("CUDA IPC: " + gpu.last_failure());
        return false;
    }
    grant.handle = *handle;
    // Another job may have ended by the time that we have news for it.
    if (job_of(peer.id) == job_of(staging_.services.me)) {
        shared_.remove_if([&](const Shared& known) {
            return known.with == &peer && known.allocation.id == grant.allocation.id;
        });
        shared_.push_back({&peer, grant.allocation});
    }
    if (shared_.size() > most_watched) {
        shared_.pop_front();
    }
    return true;
}

void Grants::sweep() noexcept {
    shared_.remove_if([this](const Shared& shared) {
        const cuda_reg::Allocation& allocation = shared.allocation;
        const bool freed = staging_.has_been_freed(allocation);
        if (freed) {
            staging_.tell(*shared.with, tag::revocation, Revocation{allocation.id});
        }
        return freed;
    });
}

}  // namespace vrdma::device
