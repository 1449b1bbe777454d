#include "patches/memory_hooks.hpp"

#include <dlfcn.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "memory/host_memory.hpp"
#include "openmpi/messages.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {
namespace {

RegistrationCache* hooked_cache = nullptr;
Lock* cache_lock = nullptr;

/// Open MPI's hook tells only of MAP_FIXED. But the CUDA driver may be given the addresses of pages
/// that a raw system call has unmapped unseen.
long map(void* start, std::size_t size, int protection, int flags, int file, off_t offset) {
    if ((flags & MAP_FIXED) != 0) {
        opal_mem_hooks_release_hook(start, size, true);
    }
    const long mapped = syscall(SYS_mmap, start, size, protection, flags, file, offset);
    if (mapped != -1) {
        host_memory.forget({std::uint64_t(mapped), mapped + size});
    }
    return mapped;
}

/// A mapping can have only one userfaultfd, so ours gives way to the program's.
long control(int file, unsigned long request, void* argument) {
    const long result = syscall(SYS_ioctl, file, request, argument);
    // The kernel reads only the low half of a request.
    if (result != -1 || errno != EBUSY || static_cast<std::uint32_t>(request) != UFFDIO_REGISTER) {
        return result;
    }
    const uffdio_range range = static_cast<uffdio_register*>(argument)->range;
    const std::scoped_lock guard(*cache_lock);
    hooked_cache->stop_watching({range.start, range.start + range.len});
    return syscall(SYS_ioctl, file, request, argument);
}

/// Open MPI's hook leaves out the range that MREMAP_FIXED replaces.
long remap(void* from, std::size_t old_size, std::size_t new_size, int flags, void* to) {
    const bool fixed = (flags & MREMAP_FIXED) != 0;
    opal_mem_hooks_release_hook(from, old_size, true);
    if (fixed) {
        opal_mem_hooks_release_hook(to, new_size, true);
    }
    return syscall(SYS_mremap, from, old_size, new_size, flags, fixed ? to : nullptr);
}

/// Open MPI's hook leaves out the newer ways to discard pages.
long advise(void* start, std::size_t size, int advice) {
    constexpr int dontneed_locked = 24;  // Linux 5.18
    constexpr int guard_install = 102;   // Linux 6.13
    constexpr int guard_remove = 103;
    if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
        advice == dontneed_locked || advice == guard_install || advice == guard_remove) {
        opal_mem_hooks_release_hook(start, size, true);
    }
    return syscall(SYS_madvise, start, size, advice);
}

/// Puts `hook` on that function of the C library, or with 0 leaves it with none. Returns the hook
/// that it had, or 0.
std::uintptr_t exchange(const char* function, std::uintptr_t hook) {
    const auto symbol = reinterpret_cast<std::uintptr_t>(dlsym(RTLD_NEXT, function));
    std::uintptr_t earlier = 0;
    opal_list_t* patches = &opal_patcher->patch_list;
    for (opal_list_item_t* item = opal_list_get_last(patches); item != opal_list_get_end(patches);
         item = opal_list_get_prev(item)) {
        auto* patch = reinterpret_cast<mca_patcher_base_patch_t*>(item);
        if (patch->patch_orig == symbol) {
            patch->patch_restore(patch);
            earlier =
                patch->patch_value != hook ? patch->patch_value : 0;  // or an earlier session's
            break;
        }
    }
    if (hook != 0) {
        opal_patcher->patch_symbol(function, hook, nullptr);
    }
    return earlier;
}

void on_release(void* start, std::size_t size, void* cache, bool /*from_allocator*/) noexcept {
    if (size > 0) {
        const AddressRange pages{to_wire(start), to_wire(start) + size};
        host_memory.forget(pages);
        static_cast<RegistrationCache*>(cache)->invalidate(pages);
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

MemoryHooks::MemoryHooks(RegistrationCache& cache, Transport& transport)
    : lanes_(transport.lanes()) {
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
    hooked_cache = &cache;
    cache_lock = &transport.lock();
    const auto install = [this](const char* function, auto* hook) {
        replaced_.emplace_back(function,
                               exchange(function, reinterpret_cast<std::uintptr_t>(hook)));
    };
    install("mmap", map);
    install("mremap", remap);
    install("madvise", advise);
    if (lanes_.has_verbs()) {
        install("ioctl", control);
    }
    cache.start_keeping(user_leaves_pinned());
    host_memory.rely_on_hooks(true);
}

MemoryHooks::~MemoryHooks() {
    host_memory.rely_on_hooks(false);
    const auto paused = lanes_.pause_control_thread();
    for (const auto& [function, theirs] : replaced_) {
        exchange(function, theirs);
    }
    if (opened_) {
        opal_mem_hooks_unregister_release(on_release);
        mca_base_framework_close(&opal_memory_base_framework);
    }
}

}  // namespace vrdma::mca
