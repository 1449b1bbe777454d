// Tells the registration cache and `host_memory` of the pages that the program gives up through the
// C library. The kernel tells the cache too (memory/page_watcher.hpp), but not of guard pages.
//
// Open MPI patches the C library for that. Where its hooks leave something out, ours stand in for
// them. A thread that is inside a function while it is patched crashes, so the control thread is
// paused.
#pragma once

#include <utility>
#include <vector>

#include "engine/transport.hpp"
#include "memory/registration_cache.hpp"

namespace vrdma::mca {

/// There is at most one in a process.
class MemoryHooks {
  public:
    /// Turns on the registration cache and `host_memory`, if the hooks are allowed and work.
    MemoryHooks(RegistrationCache& cache, Transport& transport);
    MemoryHooks(const MemoryHooks&) = delete;
    MemoryHooks& operator=(const MemoryHooks&) = delete;
    ~MemoryHooks();

  private:
    const Lanes& lanes_;
    bool opened_ = false;
    /// The functions that have our hooks, each with the hook that Open MPI had there, or 0.
    std::vector<std::pair<const char*, std::uintptr_t>> replaced_;
};

}  // namespace vrdma::mca
