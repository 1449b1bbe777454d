#include "mca/remap_hook.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "mca/ompi.hpp"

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

/// Puts `hook` in place of the one that is on mremap, and returns that; or 0 if none is.
std::uintptr_t exchange(std::uintptr_t hook) {
    const auto symbol = reinterpret_cast<std::uintptr_t>(dlsym(RTLD_NEXT, "mremap"));
    opal_list_t* patches = &opal_patcher->patch_list;
    // With no patcher, the list was never made.
    for (opal_list_item_t* item = opal_list_get_last(patches);
         item != nullptr && item != opal_list_get_end(patches); item = opal_list_get_prev(item)) {
        auto* patch = reinterpret_cast<mca_patcher_base_patch_t*>(item);
        if (patch->patch_orig == symbol) {
            patch->patch_restore(patch);
            opal_patcher->patch_symbol("mremap", hook, nullptr);
            return patch->patch_value;
        }
    }
    return 0;
}

}  // namespace

RemapHook::RemapHook()
    : theirs_(opal_leave_pinned == 1 || opal_leave_pinned_pipeline
                  ? exchange(reinterpret_cast<std::uintptr_t>(remap))
                  : 0) {}

RemapHook::~RemapHook() {
    if (theirs_ != 0) {
        exchange(theirs_);
    }
}

}  // namespace vrdma::mca
