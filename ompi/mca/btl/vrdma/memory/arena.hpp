// The memory of all of a rank's own bounce buffers. It is registered with CUDA in one call, when
// the rank first meets a GPU, and with verbs a buffer at a time.
#pragma once

#include <optional>

#include "core/settings.hpp"
#include "cuda_reg/cuda_reg.hpp"

namespace vrdma {

class Arena {
  public:
    /// Reserves addresses for all that the lanes may want. Throws std::system_error.
    Arena(cuda_reg::Registry& registry, const Settings& settings);
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena();

    /// The shape of a pool that lies here, of `count` buffers that are each a Region.
    cuda_reg::Pool::Shape cut(std::size_t buffer_size, std::size_t count, cuda_reg::Access access);
    /// Call this after the last cut(), and before any pool is used.
    void seal();
    [[nodiscard]] bool is_registered_with_cuda() const noexcept {
        return region_->is_registered_with_cuda();
    }

  private:
    cuda_reg::Registry& registry_;
    std::size_t size_;
    std::byte* const base_;
    std::size_t used_ = 0;
    std::optional<cuda_reg::Region> region_;
};

}  // namespace vrdma
