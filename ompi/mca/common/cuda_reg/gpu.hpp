// What a transport needs of the GPU, free of CUDA's types. Any thread may make any call.
//
// copy_now() waits for the device, and so may register_host(), allocate() and close(). None of
// those holds up another thread's calls.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda_reg/work.hpp"

namespace cuda_reg {

/// One of the program's contexts, with our streams and spare events in it.
class GpuContext;
/// A point in a stream.
struct GpuEvent;

/// A block from cuMemAlloc, which is the only kind that other processes and RDMA devices are let
/// into. A later block at the same address has another id. All zero stands for none.
struct Allocation {
    std::uint64_t id;
    std::uint64_t base;
    std::uint64_t size;

    [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t length) const noexcept {
        return address - base <= size && length <= size - (address - base);
    }
};

/// The addresses that belong to any kind of device memory.
struct Extent {
    Allocation range;
    bool is_shareable;  // it is an Allocation, which pools, mappings and managed memory are not
};

using IpcHandle = std::array<std::byte, 64>;

/// Another process's Allocation, as we see it.
struct IpcMapping {
    std::byte* base;
    std::uint64_t id;
};

/// A description of a GPU, for vrdma-info.
struct GpuDescription {
    std::string name;
    std::string pci_address;
    bool ipc;
    bool rdma;
    bool dma_buf;
};

class Gpu {
  public:
    /// Each has a stream of its own, so that all directions run at once. The last is the calling
    /// thread's default stream, and takes only copies of pinned memory.
    enum class Toward : std::uint8_t { host, device, other_device, after_kernels };
    /// What is set up in a context on another thread, because that may wait for running kernels.
    enum class Facility : std::uint8_t {
        flags,  // with which events cost no driver call to poll
        kernel  // which a Packing needs
    };
    enum class State : std::uint8_t { pending, done, failed };

    /// Null where there is no driver. Never initialises CUDA: that is the program's to do.
    static std::unique_ptr<Gpu> load();
    virtual ~Gpu() = default;

    /// The calls that the driver lacks, between commas. What needs one fails, and names it.
    [[nodiscard]] virtual const std::string& missing_calls() const noexcept = 0;

    /// Null for host memory, pinned or not. For memory of cuMemAlloc it takes one driver call.
    virtual GpuContext* owner(const void* address) noexcept = 0;
    /// The extent of the memory at this address. It takes no driver call if owner() has just been
    /// asked about it.
    virtual Extent extent_of(const void* address) noexcept = 0;
    /// The calling thread's context. Null if it has none, or one that has been reset.
    virtual GpuContext* current() noexcept = 0;
    /// How many different contexts owner() and current() have returned.
    [[nodiscard]] virtual std::uint64_t contexts_seen() const noexcept = 0;
    [[nodiscard]] virtual int ordinal(const GpuContext& context) const noexcept = 0;
    /// The PCI address of the context's GPU as sysfs spells it, or empty.
    virtual std::string pci_address(GpuContext& context) = 0;
    /// For tools: this one does initialise CUDA, though it makes no context. Empty on failure.
    virtual std::optional<std::vector<GpuDescription>> list() = 0;

    /// Whether any GPU reaches pageable memory by HMM. Empty until the program has started CUDA.
    virtual std::optional<bool> uses_hmm() noexcept = 0;

    /// Page-locks a range for all contexts.
    virtual bool register_host(GpuContext& context, void* base, std::size_t size) noexcept = 0;
    virtual bool is_registered(void* base) noexcept = 0;
    virtual void unregister_host(void* base) noexcept = 0;

    /// Starts to set up the facility, unless that has begun. While it has been pending for over a
    /// second, it is reported as failed.
    virtual State prepare(GpuContext& context, Facility facility) noexcept = 0;
    /// Why the facility has failed.
    virtual std::string trouble_with(GpuContext& context, Facility facility) const = 0;
    virtual void await_preparations() noexcept = 0;

    /// For a program that synchronises by itself. From now on owner() sees to it that cudaMemcpy
    /// returns only once it has landed, and nothing needs to follow kernels.
    virtual void keep_copies_synchronous() noexcept = 0;
    /// After that call, this is true only just after owner() has met new memory, to which an
    /// earlier copy may still be on its way. Such a wait ends after a few milliseconds in any case.
    [[nodiscard]] virtual bool must_follow_kernels(const GpuContext& context) const noexcept = 0;
    /// An event that follows the work now on the default stream, be that the legacy one or the
    /// calling thread's own. Null on failure.
    virtual GpuEvent* record_event(GpuContext& context) noexcept = 0;
    /// Starts work, and returns an event that follows it. Null on failure.
    virtual GpuEvent* copy(GpuContext& context, Toward toward, const Work& work) noexcept = 0;
    /// Asks the driver at most about the oldest event of its stream, and once for all that wait.
    virtual State poll(GpuEvent& event) noexcept = 0;
    /// An event starts with one reference. It is reused when the last is released.
    virtual void retain(GpuEvent& event) noexcept = 0;
    virtual void release(GpuEvent& event) noexcept = 0;
    /// Does the work, perhaps after what record_event() would follow, and waits for its end.
    virtual bool copy_now(GpuContext& context, const Work& work, bool after_kernels) noexcept = 0;

    /// Null on failure. It lasts as long as its context.
    virtual std::byte* allocate(GpuContext& context, std::size_t size) noexcept = 0;
    /// Asks the driver afresh.
    virtual Allocation allocation_at(const void* address) noexcept = 0;
    virtual std::optional<IpcHandle> share(GpuContext& context,
                                           const Allocation& allocation) noexcept = 0;
    virtual std::optional<IpcMapping> open(GpuContext& context,
                                           const IpcHandle& handle) noexcept = 0;
    /// Whether the last open() failed because this process already has part of that memory open.
    [[nodiscard]] virtual bool was_already_mapped() const noexcept = 0;
    /// Does nothing if the mapping has gone with its context.
    virtual void close(GpuContext& context, IpcMapping mapping) noexcept = 0;

    /// Sets CU_POINTER_ATTRIBUTE_SYNC_MEMOPS on its allocation, as GPUDirect RDMA requires.
    virtual bool synchronise_copies(GpuContext& context, const void* address) noexcept = 0;
    /// A dma-buf descriptor for whole pages, which the caller closes, or -1.
    virtual int export_dma_buf(GpuContext& context, void* base, std::size_t size) noexcept = 0;
    /// Whether what an RDMA device writes reaches kernels in order, by itself or after flush().
    virtual bool orders_rdma_writes(GpuContext& context) noexcept = 0;
    virtual bool flush(GpuContext& context) noexcept = 0;

    /// The driver call that failed last on this thread, and its error.
    [[nodiscard]] virtual std::string last_failure() const = 0;
};

}  // namespace cuda_reg
