// Has the kernel tell us when pages are unmapped, moved or discarded, by whatever system call.
//
// It registers mappings with a userfaultfd in write-protect mode and never protects a page, which
// brings those events and no faults. A thread that causes an event sleeps until that is read, and
// may hold malloc's lock meanwhile. So the reader is a thread that does nothing else.
#pragma once

#include <atomic>
#include <functional>

#include "core/thread.hpp"
#include "memory/mappings.hpp"

namespace vrdma {

class PageWatcher {
  public:
    /// Called on the reader's thread. It may not allocate or free memory.
    using OnLoss = std::function<void(AddressRange pages)>;

    /// Throws std::system_error if the kernel refuses, or is not seen to report a discarded page.
    explicit PageWatcher(OnLoss on_loss);
    PageWatcher(const PageWatcher&) = delete;
    PageWatcher& operator=(const PageWatcher&) = delete;
    ~PageWatcher();

    /// Returns the whole mappings that are now watched. Empty if the kernel will not watch that
    /// memory, or others could take its pages unseen.
    [[nodiscard]] std::optional<AddressRange> watch(AddressRange range) const;
    /// False if shmat() has put other memory over some of these pages, of which the kernel tells
    /// nobody.
    [[nodiscard]] bool still_watches(AddressRange pages) const noexcept;
    /// Stops watching the mappings that overlap the range, and returns them.
    std::vector<AddressRange> release(AddressRange range) const;
    /// Waits until `on_loss` has been told of all that has happened so far. False if other threads
    /// cause new events for too long. It usually costs one system call that does nothing.
    [[nodiscard]] bool settle() const noexcept;

  private:
    /// Returns 0 or the error number.
    int control(unsigned long request, void* argument) const noexcept;
    [[nodiscard]] bool add(AddressRange mappings) const noexcept;
    [[nodiscard]] bool reports_a_discarded_page();
    void read_events() noexcept;
    void stop() noexcept;

    const OnLoss on_loss_;
    const FileDescriptor events_;
    const FileDescriptor stop_;
    /// True from before a thread that unmaps pages is released until `on_loss` has been called.
    std::atomic<bool> is_reading_ = false;
    std::atomic<bool> has_heard_ = false;
    std::thread reader_;
};

}  // namespace vrdma
