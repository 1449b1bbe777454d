// How a pool grows.
#include <exception>

#include "cuda_reg/cuda_reg.hpp"
#include "cuda_reg/round_up.hpp"

namespace cuda_reg {
namespace {

constexpr std::size_t cache_line = 64;
// A refused registration costs system calls, and callers retry in a tight loop.
constexpr unsigned takes_between_tries = 4096;

}  // namespace

Pool::Pool(Registry& registry, const Shape& shape) : registry_(registry), shape_(shape) {}

void Pool::grow() {
    if (regions_.size() == shape_.max_regions) {
        return;
    }
    const std::size_t stride = round_up(shape_.buffer_size, cache_line);
    const std::size_t size = whole_pages(stride * shape_.buffers_per_region);
    std::byte* base = shape_.arena != nullptr ? shape_.arena + regions_.size() * size : nullptr;
    // With room for every buffer, give() never allocates.
    free_.reserve(buffers_.size() + shape_.buffers_per_region);
    const Region& region = regions_.emplace_back(registry_, size, shape_.access, base);
    for (std::size_t i = shape_.buffers_per_region; i-- > 0;) {
        buffers_.push_back({region.data() + i * stride, &region.pin(), this});
        free_.push_back(&buffers_.back());
    }
}

bool Pool::try_to_grow() noexcept {
    if (rest_ > 0) {
        --rest_;
        return false;
    }
    try {
        grow();
    } catch (const std::exception&) {
        rest_ = takes_between_tries;
    }
    return !free_.empty();
}

}  // namespace cuda_reg
