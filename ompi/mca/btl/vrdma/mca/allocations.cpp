#include "mca/allocations.hpp"

#include <map>

#include "core/lock.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {
namespace {

mca_mpool_base_module_t original;
Lock lock(opal_uses_threads);
std::map<std::byte*, std::size_t, std::greater<>> blocks;

void* allocate(mca_mpool_base_module_t* pool, std::size_t size, std::size_t alignment,
               std::uint32_t flags) noexcept {
    void* block = original.mpool_alloc(pool, size, alignment, flags);
    if (block != nullptr) {
        const std::scoped_lock guard(lock);
        blocks[static_cast<std::byte*>(block)] = size;
    }
    return block;
}

void forget(void* block) {
    const std::scoped_lock guard(lock);
    blocks.erase(static_cast<std::byte*>(block));
}

void* reallocate(mca_mpool_base_module_t* pool, void* block, std::size_t size) noexcept {
    forget(block);
    return original.mpool_realloc(pool, block, size);
}

void release(mca_mpool_base_module_t* pool, void* block) noexcept {
    forget(block);
    original.mpool_free(pool, block);
}

}  // namespace

Allocations::Allocations() {
    original = *mca_mpool_base_default_module;
    mca_mpool_base_default_module->mpool_alloc = allocate;
    mca_mpool_base_default_module->mpool_realloc = reallocate;
    mca_mpool_base_default_module->mpool_free = release;
}

Allocations::~Allocations() {
    *mca_mpool_base_default_module = original;
    blocks.clear();
}

std::span<std::byte> Allocations::around(void* base, std::size_t size) noexcept {
    const std::scoped_lock guard(lock);
    auto* const first = static_cast<std::byte*>(base);
    const auto block = blocks.lower_bound(first);
    if (block == blocks.end() || first + size > block->first + block->second) {
        return {};
    }
    return {block->first, block->second};
}

}  // namespace vrdma::mca
