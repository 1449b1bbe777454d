// Open MPI's hook on mremap tells the caches of the range that is moved, but not of the one that
// MREMAP_FIXED replaces, whose old pages we would go on sending. While this lives, a hook that
// tells of both stands in for it.
#pragma once

#include <cstdint>

namespace vrdma::mca {

class RemapHook {
  public:
    /// Does nothing unless Open MPI's hooks are in.
    RemapHook();
    RemapHook(const RemapHook&) = delete;
    RemapHook& operator=(const RemapHook&) = delete;
    ~RemapHook();

  private:
    std::uintptr_t theirs_;
};

}  // namespace vrdma::mca
