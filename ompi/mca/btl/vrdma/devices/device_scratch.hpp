// Device memory that reductions borrow for their partial results. It is kept for later ones, and
// goes with its context, as the node's other ranks may have it open.
#pragma once

#include <bit>
#include <list>
#include <utility>

#include "cuda_reg/async_call.hpp"
#include "cuda_reg/gpu.hpp"
#include "lanes/lane.hpp"

namespace vrdma {

class DeviceScratch {
  public:
    /// Sets `base` once it returns Result::done. It fails if the GPU has no room, or if the context
    /// would have more than 256 MiB of ours.
    Result take(cuda_reg::Gpu& gpu, cuda_reg::GpuContext& context, std::size_t size,
                std::byte*& base) noexcept {
        constexpr std::size_t least = std::size_t{1} << 20U;
        constexpr std::size_t most = std::size_t{256} << 20U;
        std::size_t total = 0;
        for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
            total += block->context == &context ? block->size : 0;
            if (block->context != &context || block->is_taken || block->size < size) {
                continue;
            }
            if (block->making && !block->making->is_over()) {
                return block->making->is_overdue() ? Result::failed : Result::pending;
            }
            if (block->making) {
                block->base = std::exchange(block->making, std::nullopt)->take();
            }
            if ((base = block->base) == nullptr) {
                blocks_.erase(block);
                return Result::failed;
            }
            block->is_taken = true;
            return Result::done;
        }
        size = std::bit_ceil(std::max(size, least));
        if (total + size > most) {
            return Result::failed;
        }
        blocks_.emplace_back(Block{&context, size}).making.emplace([&gpu, &context, size] {
            return gpu.allocate(context, size);
        });
        return Result::pending;
    }

    void give(const std::byte* base, const cuda_reg::GpuContext* context) noexcept {
        for (Block& block : blocks_) {
            block.is_taken = block.is_taken && (block.base != base || block.context != context);
        }
    }

  private:
    struct Block {
        cuda_reg::GpuContext* context;
        std::size_t size;
        std::byte* base = nullptr;
        bool is_taken = false;
        std::optional<cuda_reg::AsyncCall<std::byte*>> making{};
    };

    std::list<Block> blocks_;
};

}  // namespace vrdma
