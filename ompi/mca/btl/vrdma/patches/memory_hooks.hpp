// Tells the registration cache of the pages that the program gives up through the C library. The
// kernel tells it too (memory/page_watcher.hpp), but not of guard pages, nor of shmat() over a
// range.
//
// Open MPI patches the C library for that. Two of its hooks leave something out, so ours stand in
// for them: the range that MREMAP_FIXED replaces, and the newer ways of madvise() to discard pages.
// A thread that is inside a function while it is patched crashes, so the control thread is paused.
#pragma once

#include <cstdint>

#include "engine/lanes.hpp"
#include "memory/registration_cache.hpp"

namespace vrdma::mca {

class MemoryHooks {
  public:
    /// Turns on the registration cache and `host_memory`, if the hooks are allowed and work.
    MemoryHooks(RegistrationCache& cache, const Lanes& lanes);
    MemoryHooks(const MemoryHooks&) = delete;
    MemoryHooks& operator=(const MemoryHooks&) = delete;
    ~MemoryHooks();

  private:
    const Lanes& lanes_;
    bool opened_ = false;
    // Open MPI's own hooks, which ours call, or 0.
    std::uintptr_t their_mremap_ = 0;
    std::uintptr_t their_madvise_ = 0;
};

}  // namespace vrdma::mca
