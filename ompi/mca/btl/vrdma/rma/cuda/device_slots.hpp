// Bounce buffers in device memory, which the node's other ranks open by IPC. Through them goes what
// cannot itself be shared: memory from pools and mappings, and data with gaps.
//
// They are never freed, as peers may have them open. They go with their context.
#pragma once

#include <vector>

#include "core/clock.hpp"
#include "cuda_reg/async_call.hpp"
#include "rma/staging.hpp"

namespace vrdma::rma {

class DeviceSlots {
  public:
    /// NVLink carries this in about the time that it takes to start a copy and hear of its end.
    static constexpr std::size_t size = std::size_t{4} << 20U;
    static constexpr std::size_t count = 16;

    DeviceSlots(const Services& services, cuda_reg::GpuContext& context)
        : services_(services), context_(context) {}

    /// Whether the slots are being allocated, and are worth waiting for. If they cannot be
    /// allocated there are none, which counts as a fallback.
    bool are_coming() noexcept {
        if (share.allocation.size == 0 && !making_ && backoff_.is_over()) {
            making_.emplace([this] { return make(); });
        }
        if (!making_ || !making_->is_over()) {
            return making_ && !making_->is_overdue();
        }
        if (const std::string trouble = std::exchange(making_, std::nullopt)->take();
            !trouble.empty()) {
            services_.listener.fall_back("CUDA IPC: " + trouble);
            backoff_.note_failure();
            return false;
        }
        share = made_;
        for (std::size_t slot = 0; slot < count; ++slot) {
            free.push_back(from_wire(share.allocation.base + slot * size));
        }
        return false;
    }
    std::byte* take() noexcept {
        std::byte* slot = free.back();
        free.pop_back();
        return slot;
    }

    Share share{};
    std::vector<std::byte*> free;

  private:
    /// Runs on the AsyncCall's thread. Returns what went wrong, if anything.
    std::string make() {
        cuda_reg::Gpu& gpu = *services_.registry.gpu();
        if (made_.allocation.size == 0) {
            const std::byte* base = gpu.allocate(context_, count * size);
            if (base == nullptr) {
                return gpu.last_failure();
            }
            made_.allocation = gpu.extent_of(base).range;
        }
        const std::optional<cuda_reg::IpcHandle> handle = gpu.share(context_, made_.allocation);
        made_.handle = handle.value_or(cuda_reg::IpcHandle{});
        return handle ? "" : gpu.last_failure();
    }

    const Services& services_;
    cuda_reg::GpuContext& context_;
    Backoff backoff_;
    Share made_{};
    std::optional<cuda_reg::AsyncCall<std::string>> making_;
};

}  // namespace vrdma::rma
