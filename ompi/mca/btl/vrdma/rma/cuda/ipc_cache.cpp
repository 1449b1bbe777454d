#include "rma/cuda/ipc_cache.hpp"

#include <algorithm>

namespace vrdma::rma {

Import::Import(const Services& services, const Peer& its_owner, cuda_reg::GpuContext& its_context,
               const Share& share)
    : owner(its_owner),
      context(its_context),
      allocation(share.allocation),
      services_(services),
      mapping_(services.registry.gpu()->open(context, share.handle)) {
    ++services.counters.ipc_cache.misses;
    if (mapping_) {
        ++services.counters.ipc_handles;
    } else {
        trouble_ = services.registry.gpu()->last_failure() +
                   " (the GPUs need peer access, and the ranks one IPC namespace)";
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
    const auto found = index_.find({&owner, allocation, &context});
    if (found == index_.end()) {
        return nullptr;
    }
    imports_.splice(imports_.begin(), imports_, found->second);
    return imports_.front();
}

template <typename Test>
void IpcCache::drop_if(Test test) noexcept {
    for (auto next = imports_.begin(); next != imports_.end();) {
        if (const auto entry = next++; test(**entry)) {
            index_.erase({&(*entry)->owner, (*entry)->allocation.id, &(*entry)->context});
            unwanted_.splice(unwanted_.end(), imports_, entry);
        }
    }
}

std::shared_ptr<Import> IpcCache::open(const Peer& owner, cuda_reg::GpuContext& context,
                                       const Share& share) noexcept {
    const cuda_reg::Allocation& fresh = share.allocation;
    if (auto known = find(owner, context, fresh.id)) {
        return known;
    }
    // What lay at these addresses has been freed.
    drop_if([&](const Import& import) {
        const cuda_reg::Allocation& old = import.allocation;
        return &import.owner == &owner && old.id != fresh.id &&
               old.base < fresh.base + fresh.size && fresh.base < old.base + old.size;
    });
    auto import = std::make_shared<Import>(services_, owner, context, share);
    // CUDA opens nothing over memory that is still open here, or in another context. Those that are
    // unwanted are the likely cause, and after them any other of this owner's.
    for (const bool all : {false, true}) {
        if (!import->is_open() && services_.registry.gpu()->was_already_mapped()) {
            drop_if([&](const Import& other) { return all && &other.owner == &owner; });
            sweep();
            import = std::make_shared<Import>(services_, owner, context, share);
        }
    }
    imports_.push_front(import);
    index_[{&owner, fresh.id, &context}] = imports_.begin();
    if (imports_.size() > services_.settings.cuda_ipc_handles.value_or(4096)) {
        drop_if([last = imports_.back().get()](const Import& other) { return &other == last; });
    }
    return import;
}

bool IpcCache::on_revocation(Peer& owner, const Revocation& revocation) noexcept {
    drop_if([&](const Import& import) {
        return &import.owner == &owner && import.allocation.id == revocation.allocation;
    });
    return true;
}

}  // namespace vrdma::rma
