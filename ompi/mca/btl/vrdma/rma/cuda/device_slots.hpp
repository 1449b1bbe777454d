// Bounce buffers in device memory, which the node's other ranks open by IPC. Through them goes what
// cannot itself be shared: memory from pools and mappings, and data with gaps.
//
// They are never freed, as peers may have them open. They go with their context.
#pragma once

#include <vector>

#include "rma/staging.hpp"

namespace vrdma::rma {

class DeviceSlots {
  public:
    /// If they cannot be made, there are none, and that counts as a fallback.
    DeviceSlots(const Services& services, cuda_reg::GpuContext& context)
        : size(services.settings.chunk_size) {
        cuda_reg::Gpu& gpu = *services.registry.gpu();
        std::byte* base = gpu.allocate(context, services.settings.bounce_slots() * size);
        share.allocation = gpu.allocation_at(base);
        const auto handle = base != nullptr ? gpu.share(context, share.allocation) : std::nullopt;
        if (!handle) {
            services.listener.fall_back("CUDA IPC: " + gpu.last_failure());
            return;
        }
        share.handle = *handle;
        for (std::size_t slot = 0; slot < services.settings.bounce_slots(); ++slot) {
            free.push_back(base + slot * size);
        }
    }

    const std::size_t size;
    Share share{};
    std::vector<std::byte*> free;
};

}  // namespace vrdma::rma
