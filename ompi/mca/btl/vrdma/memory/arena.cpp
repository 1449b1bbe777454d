#include "memory/arena.hpp"

#include <sys/mman.h>

#include <cassert>
#include <system_error>
#include <utility>

namespace vrdma {
namespace {

using cuda_reg::whole_pages;

/// Two pools for verbs, one each for self and shm, and the copier's.
std::size_t most_needed(const Settings& settings) {
    return 2 * (settings.bounce_slots() + settings.local_slots()) *
               whole_pages(settings.chunk_size) +
           Settings::slabs * whole_pages(settings.slab_size()) +
           Settings::cells * Settings::cell_size;
}

}  // namespace

Arena::Arena(cuda_reg::Registry& registry, const Settings& settings)
    : registry_(registry),
      size_(most_needed(settings)),
      base_(static_cast<std::byte*>(mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    if (base_ == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), "mmap of the bounce buffers");
    }
    // On older kernels a fork would let copy-on-write move pages from under the devices.
    madvise(base_, size_, MADV_DONTFORK);
    madvise(base_, size_, MADV_NOHUGEPAGE);  // so that only the buffers in use take memory
    registry.register_aside();
}

Arena::~Arena() {
    region_.reset();
    munmap(base_, size_);
}

cuda_reg::Pool::Shape Arena::cut(std::size_t buffer_size, std::size_t count,
                                 cuda_reg::Access access) {
    std::byte* start = base_ + std::exchange(used_, used_ + count * whole_pages(buffer_size));
    assert(used_ <= size_ && !region_);
    return {buffer_size, 1, count, access, start};
}

void Arena::seal() {
    munmap(base_ + used_, size_ - used_);
    size_ = used_;
    region_.emplace(registry_, base_, size_);
}

}  // namespace vrdma
