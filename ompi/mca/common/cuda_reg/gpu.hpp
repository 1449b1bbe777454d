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

namespace cuda_reg {

/// One of the program's contexts, with our streams and spare events in it.
class GpuContext;
/// A point in a stream.
struct GpuEvent;

/// Blocks of one size, at equal distances on each side, in one plane or several.
struct Rows {
    std::byte* to;
    const std::byte* from;
    std::size_t width;
    std::size_t height = 1;
    std::size_t to_pitch = 0;
    std::size_t from_pitch = 0;
    std::size_t depth = 1;
    std::size_t to_plane_pitch = 0;  // each is a multiple of that side's pitch
    std::size_t from_plane_pitch = 0;

    /// Calls `copy(to, from, width)` for each block, until that returns false.
    template <typename Copy>
    bool all_blocks(Copy copy) const {
        for (std::size_t block = 0; block < depth * height; ++block) {
            const std::size_t plane = block / height;
            const std::size_t row = block % height;
            if (!copy(to + plane * to_plane_pitch + row * to_pitch,
                      from + plane * from_plane_pitch + row * from_pitch, width)) {
                return false;
            }
        }
        return true;
    }
};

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

using IpcHandle = std::array<std::byte, 64>;

/// Another process's Allocation, as we see it.
struct IpcMapping {
    std::byte* base;
    std::uint64_t id;
};

/// A GPU, for people.
struct GpuDescription {
    std::string name;
    std::string pci_address;
    bool ipc;
    bool rdma;
    bool dma_buf;
};

class Gpu {
  public:
    enum class Toward : std::uint8_t { host, device, other_device };
    enum class State : std::uint8_t { pending, done, failed };

    /// Null where there is no driver. Never initialises CUDA: that is the program's to do.
    static std::unique_ptr<Gpu> load();
    virtual ~Gpu() = default;

    /// The calls that the driver lacks, between commas. What needs one fails, and names it.
    [[nodiscard]] virtual const std::string& missing_calls() const noexcept = 0;

    /// Null for host memory, pinned or not.
    virtual GpuContext* owner(const void* address) noexcept = 0;
    /// The calling thread's context. Null if it has none, or one that has been reset.
    virtual GpuContext* current() noexcept = 0;
    /// How many contexts those two have met.
    [[nodiscard]] virtual std::uint64_t contexts_seen() const noexcept = 0;
    [[nodiscard]] virtual int ordinal(const GpuContext& context) const noexcept = 0;
    /// As sysfs spells it, or empty.
    virtual std::string pci_address(GpuContext& context) = 0;
    /// For tools: this one does initialise CUDA, though it makes no context. Empty on failure.
    virtual std::optional<std::vector<GpuDescription>> list() = 0;

    /// Page-locks a range for all contexts.
    virtual bool register_host(GpuContext& context, void* base, std::size_t size) noexcept = 0;
    virtual bool is_registered(void* base) noexcept = 0;
    virtual void unregister_host(void* base) noexcept = 0;

    /// An event that follows the work now on the default stream, be that the legacy one or the
    /// calling thread's own. Null on failure.
    virtual GpuEvent* record_event(GpuContext& context) noexcept = 0;
    /// Starts copies that wait for no other stream. Null on failure.
    virtual GpuEvent* copy(GpuContext& context, Toward toward,
                           std::span<const Rows> copies) noexcept = 0;
    /// Asks the driver only about the oldest event of its stream, and once for all that wait on it.
    virtual State poll(GpuEvent& event) noexcept = 0;
    virtual void release(GpuEvent& event) noexcept = 0;
    /// Copies in order, perhaps after what record_event() would follow, and waits once for all.
    virtual bool copy_now(GpuContext& context, std::span<const Rows> copies,
                          bool after_kernels) noexcept = 0;

    /// Null on failure.
    virtual std::byte* allocate(GpuContext& context, std::size_t size) noexcept = 0;
    virtual void deallocate(void* base) noexcept = 0;
    virtual Allocation allocation_at(const void* address) noexcept = 0;
    virtual std::optional<IpcHandle> share(GpuContext& context,
                                           const Allocation& allocation) noexcept = 0;
    virtual std::optional<IpcMapping> open(GpuContext& context,
                                           const IpcHandle& handle) noexcept = 0;
    /// Whether that failed because this process has part of that memory open.
    [[nodiscard]] virtual bool was_already_mapped() const noexcept = 0;
    /// Does nothing if the mapping has gone with its context.
    virtual void close(GpuContext& context, IpcMapping mapping) noexcept = 0;

    /// Sets CU_POINTER_ATTRIBUTE_SYNC_MEMOPS on the allocation, as GPUDirect RDMA requires.
    virtual bool synchronise_copies(GpuContext& context, const Allocation& allocation) noexcept = 0;
    /// A dma-buf descriptor for whole pages, which the caller closes, or -1.
    virtual int export_dma_buf(GpuContext& context, void* base, std::size_t size) noexcept = 0;
    /// Whether what an RDMA device writes reaches kernels in order, by itself or after flush().
    virtual bool orders_rdma_writes(GpuContext& context) noexcept = 0;
    virtual bool flush(GpuContext& context) noexcept = 0;

    /// The driver call that failed last on this thread, and its error.
    [[nodiscard]] virtual std::string last_failure() const = 0;
};

}  // namespace cuda_reg
