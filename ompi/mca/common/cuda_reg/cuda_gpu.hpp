// The Gpu interface on CUDA's driver. gpu.cpp has contexts and host memory, gpu_copies.cpp streams
// and events, and gpu_sharing.cpp IPC and GPUDirect.
//
// Streams and events are never destroyed: they go with their context, which the program may have
// ended, and then any use of them can crash the driver.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "cuda_reg/driver.hpp"
#include "cuda_reg/gpu.hpp"

namespace cuda_reg {

/// A stream, and our events that it has yet to be seen to reach.
struct GpuStream {
    CUstream handle = nullptr;
    std::deque<GpuEvent*> pending;
    std::uint64_t misses = 0;  // queries that found the oldest not reached
};

struct GpuEvent {
    CUevent handle;
    GpuContext* context;
    GpuStream* stream = nullptr;
    Gpu::State state = Gpu::State::pending;
    std::uint64_t misses_seen = 0;  // its stream's, at the last poll
};

class GpuContext {
  public:
    CUcontext handle = nullptr;
    unsigned long long id = 0;  // tells a reset context from its successor at the same handle
    CUdevice device = 0;
    /// Each thread's own default stream. It follows the legacy one, which we never touch: that
    /// would break any graph capture on a blocking stream.
    std::map<std::thread::id, GpuStream> defaults;
    /// Blocking too, for a thread whose own is being captured.
    GpuStream order;
    std::array<GpuStream, 3> copies{};  // by Toward, so that all directions run at once
    std::deque<GpuEvent> events;
    std::vector<GpuEvent*> spare;
};

class CudaGpu final : public Gpu {
  public:
    explicit CudaGpu(Driver driver) : cu_(std::move(driver)) {}

    [[nodiscard]] const std::string& missing_calls() const noexcept override { return cu_.missing; }
    GpuContext* owner(const void* address) noexcept override;
    GpuContext* current() noexcept override;
    [[nodiscard]] std::uint64_t contexts_seen() const noexcept override {
        const std::scoped_lock guard(mutex_);
        return contexts_.size();
    }
    [[nodiscard]] int ordinal(const GpuContext& context) const noexcept override {
        return context.device;
    }
    std::string pci_address(GpuContext& context) override { return address_of(context.device); }
    std::optional<std::vector<GpuDescription>> list() override;
    bool register_host(GpuContext& context, void* base, std::size_t size) noexcept override;
    bool is_registered(void* base) noexcept override;
    void unregister_host(void* base) noexcept override;

    GpuEvent* record_event(GpuContext& context) noexcept override;
    GpuEvent* copy(GpuContext& context, Toward toward,
                   std::span<const Rows> copies) noexcept override;
    State poll(GpuEvent& event) noexcept override;
    void release(GpuEvent& event) noexcept override;
    bool copy_now(GpuContext& context, std::span<const Rows> copies,
                  bool after_kernels) noexcept override;

    std::byte* allocate(GpuContext& context, std::size_t size) noexcept override;
    void deallocate(void* base) noexcept override;
    Allocation allocation_at(const void* address) noexcept override;
    std::optional<IpcHandle> share(GpuContext& context,
                                   const Allocation& allocation) noexcept override;
    std::optional<IpcMapping> open(GpuContext& context, const IpcHandle& handle) noexcept override;
    [[nodiscard]] bool was_already_mapped() const noexcept override {
        return failure_ == CUDA_ERROR_ALREADY_MAPPED;
    }
    void close(GpuContext& context, IpcMapping mapping) noexcept override;
    bool synchronise_copies(GpuContext& context, const Allocation& allocation) noexcept override;
    int export_dma_buf(GpuContext& context, void* base, std::size_t size) noexcept override;
    bool orders_rdma_writes(GpuContext& context) noexcept override;
    bool flush(GpuContext& context) noexcept override;

    [[nodiscard]] std::string last_failure() const override;

  private:
    /// All zero for memory that CUDA does not know, and before the program has initialised CUDA.
    struct Attributes {
        unsigned type = 0;
        CUcontext context = nullptr;
        unsigned managed = 0;
        int ordinal = 0;
        unsigned long long id = 0;
    };

    static CUdeviceptr pointer(const void* address) {
        return reinterpret_cast<CUdeviceptr>(address);
    }
    Attributes attributes(const void* address) const;
    /// 0 if the driver is too old to know it.
    [[nodiscard]] int attribute(CUdevice device, CUdevice_attribute name) const;
    [[nodiscard]] std::string address_of(CUdevice device) const;
    [[nodiscard]] CUcontext context_on(int ordinal) const;
    GpuContext& meet(CUcontext handle);

    /// Null if it cannot be made.
    GpuStream* have(GpuStream& stream, unsigned flags) const;
    GpuStream* default_stream(GpuContext& context);
    GpuEvent* record(GpuContext& context, GpuStream& stream) const;
    bool start_all(std::span<const Rows> copies, CUstream stream);
    bool start_at_once(const Rows& rows, CUstream stream) const;
    [[nodiscard]] bool needs_flush(const GpuContext& context) const;

    static bool ok(const char* call, CUresult result) {
        if (result != CUDA_SUCCESS) {
            failed_call_ = call;
            failure_ = result;
        }
        return result == CUDA_SUCCESS;
    }

    /// While any thread captures a graph, calls such as a query would otherwise fail, and break
    /// that.
    template <typename Work>
    auto beside_captures(Work work) const {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        cu_.exchange_capture_mode(&mode);
        const auto result = work();
        cu_.exchange_capture_mode(&mode);
        return result;
    }

    /// Runs `work` with `wanted` current, and leaves the thread's own context as it was.
    template <typename Work>
    bool inside(CUcontext wanted, Work work) {
        CUcontext before = nullptr;
        cu_.ctx_get_current(&before);
        if (wanted == nullptr || wanted == before) {
            return beside_captures(work);
        }
        if (!ok("cuCtxPushCurrent", cu_.ctx_push_current(wanted))) {
            return false;
        }
        const bool done = beside_captures(work);
        cu_.ctx_pop_current(&before);
        return done;
    }

    Driver cu_;
    mutable std::mutex mutex_;  // for the contexts, with their streams and events
    std::deque<GpuContext> contexts_;
    static inline thread_local const char* failed_call_ = "";
    static inline thread_local CUresult failure_ = CUDA_SUCCESS;
};

}  // namespace cuda_reg
