#include "patches/memory_hooks.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "memory/host_memory.hpp"
#include "openmpi/messages.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {
namespace {

long remap(void* from, std::size_t old_size, std::size_t new_size, int flags, void* to) {
    const bool fixed = (flags & MREMAP_FIXED) != 0;
    opal_mem_hooks_release_hook(from, old_size, true);
    if (fixed) {
        opal_mem_hooks_release_hook(to, new_size, true);
    }
    return syscall(SYS_mremap, from, old_size, new_size, flags, fixed ? to : nullptr);
}

long advise(void* start, std::size_t size, int advice) {
    constexpr int dontneed_locked = 24;  // Linux 5.18
    constexpr int guard_install = 102;   // Linux 6.13
    if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
        advice == dontneed_locked || advice == guard_install) {
        opal_mem_hooks_release_hook(start, size, true);
    }
    return syscall(SYS_madvise, start, size, advice);
}

/// Puts `hook` in place of Open MPI's hook on that function. Returns Open MPI's, or 0 if there was
/// none.
std::uintptr_t exchange(const char* function, std::uintptr_t hook) {
    const auto symbol = reinterpret_cast<std::uintptr_t>(dlsym(RTLD_NEXT, function));
    opal_list_t* patches = &opal_patcher->patch_list;
    for (opal_list_item_t* item = opal_list_get_last(patches); item != opal_list_get_end(patches);
         item = opal_list_get_prev(item)) {
        auto* patch = reinterpret_cast<mca_patcher_base_patch_t*>(item);
        if (patch->patch_orig == symbol) {
            patch->patch_restore(patch);
            opal_patcher->patch_symbol(function, hook, nullptr);
            return patch->patch_value;
        }
    }
    return 0;
}

void on_release(void* start, std::size_t size, void* cache, bool /*from_allocator*/) noexcept {
    if (size > 0) {
        static_cast<RegistrationCache*>(cache)->invalidate({to_wire(start), to_wire(start) + size});
    }
}

/// Open MPI takes its hooks out when an MPI Session ends, and goes on saying that they are in.
bool hears_of_unmapping(RegistrationCache& cache) {
    munmap(mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1);
    return cache.has_stale();
}

/// Whether the user set mpi_leave_pinned to 1. Other components change its default to 1, so the
/// value alone does not tell.
bool user_leaves_pinned() {
    mca_base_var_source_t source{};
    mca_base_var_get_value(mca_base_var_find("ompi", "mpi", nullptr, "leave_pinned"), nullptr,
                           &source, nullptr);
    return opal_leave_pinned > 0 && source != MCA_BASE_VAR_SOURCE_DEFAULT;
}

}  // namespace

MemoryHooks::MemoryHooks(RegistrationCache& cache, const Lanes& lanes) : lanes_(lanes) {
    if (opal_leave_pinned == 0 && !opal_leave_pinned_pipeline) {
        return;
    }
    const auto paused = lanes_.pause_control_thread();
    opened_ =
        mca_base_framework_open(&opal_memory_base_framework, MCA_BASE_OPEN_DEFAULT) == OPAL_SUCCESS;
    if (!opened_ || opal_mem_hooks_register_release(on_release, &cache) != OPAL_SUCCESS ||
        !hears_of_unmapping(cache)) {
        log("Open MPI's memory hooks are not in, so no registration is kept");
        return;
    }
    their_mremap_ = exchange("mremap", reinterpret_cast<std::uintptr_t>(remap));
    their_madvise_ = exchange("madvise", reinterpret_cast<std::uintptr_t>(advise));
    cache.start_keeping(user_leaves_pinned());
    host_memory.rely_on(cache.watcher());
    if (!cache.why_unwatched().empty()) {
        log("the kernel will not tell of unmapped pages (" + cache.why_unwatched() + ')');
    }
}

MemoryHooks::~MemoryHooks() {
    host_memory.rely_on(nullptr);
    const auto paused = lanes_.pause_control_thread();
    if (their_mremap_ != 0) {
        exchange("mremap", their_mremap_);
    }
    if (their_madvise_ != 0) {
        exchange("madvise", their_madvise_);
    }
    if (opened_) {
        opal_mem_hooks_unregister_release(on_release);
        mca_base_framework_close(&opal_memory_base_framework);
    }
}

}  // namespace vrdma::mca
