#include "mca/grdma.hpp"

#include <algorithm>

namespace vrdma::mca {
namespace {

/// grdma allocates these and constructs only the first member.
struct Registration {
    mca_rcache_base_registration_t base;
    cuda_reg::Pin pin;
};

cuda_reg::Pin* pin_of(mca_rcache_base_registration_t* registration) {
    return &reinterpret_cast<Registration*>(registration)->pin;
}

int on_eviction(void* /*cache*/, mca_rcache_base_registration_t* registration) {
    std::destroy_at(pin_of(registration));
    return OPAL_SUCCESS;
}

}  // namespace

Grdma::Grdma(cuda_reg::Registry& registry, Counters& counters)
    : registry_(registry), counters_(counters) {
    // Open MPI takes its memory hooks out when an MPI Session ends, but goes on thinking them in.
    if (opal_list_is_empty(&mca_rcache_base_modules)) {
        mca_rcache_base_used_mem_hooks = 0;
    }
    // All now: the memory hooks walk the list of caches from any thread, with no lock.
    for (std::size_t kind = 1; kind < caches_.size(); ++kind) {
        Cache& cache = caches_[kind];
        std::string name = "vrdma." + std::to_string(kind);
        mca_rcache_base_resources_t resources{name.data(), &cache, sizeof(Registration), on_miss,
                                              on_eviction};
        cache = {this, static_cast<Access>(kind),
                 mca_rcache_base_module_create("grdma", nullptr, &resources)};
    }
    remap_hook_.emplace();  // the first cache has put the hooks in
    registry_.set_evictor([this] { return evict(); });
}

Grdma::~Grdma() {
    registry_.set_evictor(nullptr);
    for (const Cache& cache : caches_) {
        if (cache.module != nullptr) {
            mca_rcache_base_module_destroy(cache.module);
        }
    }
}

int Grdma::on_miss(void* cache, void* base, std::size_t size,
                   mca_rcache_base_registration_t* registration) {
    const auto& [owner, access, module] = *static_cast<Cache*>(cache);
    cuda_reg::Pin pin = owner->registry_.pin(base, size, access);
    if (!pin) {
        return OPAL_ERROR;  // the registry has already evicted all that would help
    }
    std::construct_at(pin_of(registration), std::move(pin));
    ++owner->counters_.host_cache.misses;
    return OPAL_SUCCESS;
}

bool Grdma::evict() noexcept {
    return std::ranges::any_of(caches_, [](const Cache& cache) {
        return cache.module != nullptr && cache.module->rcache_evict(cache.module);
    });
}

PinCache::Entry Grdma::acquire(void* base, std::size_t size, Access access) noexcept {
    mca_rcache_base_module_t* module = caches_[static_cast<std::size_t>(access)].module;
    mca_rcache_base_registration_t* registration = nullptr;
    const auto look_up = [&](void* from, std::size_t length) {
        return module != nullptr &&
               module->rcache_register(module, from, length, 0, 0, &registration) == OPAL_SUCCESS;
    };
    const std::span whole = Allocations::around(base, size);
    if ((whole.size() > size && look_up(whole.data(), whole.size())) || look_up(base, size)) {
        return {pin_of(registration), registration};
    }
    return {};
}

void Grdma::release(PinCache::Entry entry) noexcept {
    auto* registration = static_cast<mca_rcache_base_registration_t*>(entry.token);
    registration->rcache->rcache_deregister(registration->rcache, registration);
}

}  // namespace vrdma::mca
