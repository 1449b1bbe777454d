#include "device/ipc_cache.hpp"

#include <algorithm>

namespace vrdma::device {

Import::Import(const Services& services, const Peer& its_owner, cuda_reg::GpuContext& its_context,
               const Grant& grant)
    : owner(its_owner),
      context(its_context),
      allocation(grant.allocation),
      services_(services),
      mapping_(services.registry.gpu()->open(context, grant.handle)) {
    ++services.counters.ipc_cache.misses;
    if (mapping_) {
        ++services.counters.ipc_handles;
    } else {
        trouble_ = services.registry.gpu()->last_failure() +
                   " (each rank must see the other's GPU, and have peer access to it)";
    }
}

Import::~Import() {
    if (mapping_) {
        services_.registry.gpu()->close(context, *mapping_);
        --services_.counters.ipc_handles;
    }
}

const std::byte* Import::view(std::uint64_t address, std::size_t size) const noexcept {
    if (mapping_ && allocation.holds(address, size)) {
        return mapping_->base + (address - allocation.base);
    }
    services_.listener.fall_back("CUDA IPC: " + trouble_);
    return nullptr;
}

std::shared_ptr<Import> IpcCache::find(const Peer& owner, const cuda_reg::GpuContext& context,
                                       std::uint64_t allocation) noexcept {
    const auto found = std::ranges::find_if(imports_, [&](const auto& import) {
        return &import->owner == &owner && &import->context == &context &&
               import->allocation.id == allocation;
    });
    if (found == imports_.end()) {
        return nullptr;
    }
    imports_.splice(imports_.begin(), imports_, found);
    return imports_.front();
}

std::shared_ptr<Import> IpcCache::open(const Peer& owner, cuda_reg::GpuContext& context,
                                       const Grant& grant) noexcept {
    const cuda_reg::Allocation& fresh = grant.allocation;
    if (auto known = find(owner, context, fresh.id)) {
        return known;
    }
    // What lay at these addresses has been freed, and CUDA opens nothing over it.
    imports_.remove_if([&](const auto& import) {
        const cuda_reg::Allocation& old = import->allocation;
        return &import->owner == &owner && old.id != fresh.id &&
               old.base < fresh.base + fresh.size && fresh.base < old.base + old.size;
    });
    auto import =
        imports_.emplace_front(std::make_shared<Import>(services_, owner, context, grant));
    if (imports_.size() > services_.settings.cuda_ipc_handles) {
        imports_.pop_back();
    }
    return import;
}

bool IpcCache::on_revocation(Peer& owner, const Revocation& revocation) noexcept {
    imports_.remove_if([&](const auto& import) {
        return &import->owner == &owner && import->allocation.id == revocation.allocation;
    });
    return true;
}

}  // namespace vrdma::device
