// Verbs registrations of the program's memory, kept in Open MPI's grdma caches.
#pragma once

#include <array>

#include "core/memory.hpp"
#include "mca/allocations.hpp"
#include "mca/ompi.hpp"
#include "mca/remap_hook.hpp"

namespace vrdma::mca {

class Grdma {
  public:
    Grdma(cuda_reg::Registry& registry, Counters& counters);
    Grdma(const Grdma&) = delete;
    Grdma& operator=(const Grdma&) = delete;
    ~Grdma();

    PinCache::Entry acquire(void* base, std::size_t size, Access access) noexcept;
    static void release(PinCache::Entry entry) noexcept;

  private:
    /// One for each kind of access: a cache would widen a registration to serve two kinds.
    struct Cache {
        Grdma* owner;
        Access access;
        mca_rcache_base_module_t* module;
    };

    static int on_miss(void* cache, void* base, std::size_t size,
                       mca_rcache_base_registration_t* registration);
    bool evict() noexcept;

    cuda_reg::Registry& registry_;
    Counters& counters_;
    Allocations allocations_;
    std::optional<RemapHook> remap_hook_;
    std::array<Cache, static_cast<std::size_t>(Access::all) + 1> caches_{};
};

}  // namespace vrdma::mca
