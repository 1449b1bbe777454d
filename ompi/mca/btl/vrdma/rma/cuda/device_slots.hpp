// Bounce buffers in device memory, which the node's other ranks open by IPC. Through them goes what
// cannot itself be shared: memory from pools and mappings, and data with gaps.
//
// They are never freed, as peers may have them open. They go with their context.
#pragma once

#include <variant>
#include <vector>

#include "cuda_reg/errand.hpp"
#include "rma/staging.hpp"

namespace vrdma::rma {

class DeviceSlots {
  public:
    DeviceSlots(const Services& services, cuda_reg::GpuContext& context)
        : size(services.settings.chunk_size),
          services_(services),
          making_([&gpu = *services.registry.gpu(), &context,
                   total = services.settings.bounce_slots() * size]() -> Made {
              const std::byte* base = gpu.allocate(context, total);
              const cuda_reg::Allocation allocation = gpu.allocation_at(base);
              const auto handle = base != nullptr ? gpu.share(context, allocation) : std::nullopt;
              return handle ? Made(Share{allocation, *handle}) : Made(gpu.last_failure());
          }) {}

    /// Whether they are still being made, and worth waiting for. If they cannot be made, there are
    /// none, and that counts as a fallback.
    bool are_coming() noexcept {
        if (!making_ || !making_->is_over()) {
            return making_ && !making_->is_overdue();
        }
        const Made made = std::exchange(making_, std::nullopt)->take();
        if (const auto* trouble = std::get_if<std::string>(&made)) {
            services_.listener.fall_back("CUDA IPC: " + *trouble);
            return false;
        }
        share = *std::get_if<Share>(&made);
        for (std::size_t slot = 0; slot < services_.settings.bounce_slots(); ++slot) {
            free.push_back(from_wire(share.allocation.base + slot * size));
        }
        return false;
    }
    std::byte* take() noexcept {
        std::byte* slot = free.back();
        free.pop_back();
        return slot;
    }

    const std::size_t size;
    Share share{};
    std::vector<std::byte*> free;

  private:
    using Made = std::variant<Share, std::string>;

    const Services& services_;
    std::optional<cuda_reg::Errand<Made>> making_;
};

}  // namespace vrdma::rma
