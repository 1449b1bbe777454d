// Buffers for messages, in three sizes so that a short message does not hold a long one's memory.
#pragma once

#include <algorithm>
#include <array>

#include "cuda_reg/cuda_reg.hpp"

namespace vrdma {

class SizedPools {
  public:
    /// No more buffers than this are ever out.
    static constexpr std::size_t max_buffers = 16 * 256 + 32 * 32 + 64 * 8;

    SizedPools(cuda_reg::Registry& registry, std::size_t largest, cuda_reg::Access access)
        : pools_{{{registry, {std::min<std::size_t>(256, largest), 256, 16, access}},
                  {registry, {std::min<std::size_t>(4096 + 128, largest), 32, 32, access}},
                  {registry, {largest, 8, 64, access}}}} {}

    /// Makes sure of some buffers of each size. Throws std::system_error.
    void prime() {
        for (cuda_reg::Pool& pool : pools_) {
            pool.grow();
        }
    }

    /// Null if those of that size have run out.
    cuda_reg::Buffer* take(std::size_t size) noexcept {
        for (cuda_reg::Pool& pool : pools_) {
            if (size <= pool.buffer_size()) {
                return pool.take();
            }
        }
        return nullptr;
    }

  private:
    std::array<cuda_reg::Pool, 3> pools_;
};

}  // namespace vrdma
