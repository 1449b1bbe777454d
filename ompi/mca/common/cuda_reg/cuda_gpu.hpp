// The Gpu interface on CUDA's driver. Each of the gpu_*.cpp files has one part of it.
//
// Streams and events are never destroyed: they go with their context, which the program may have
// ended, and then any use of them can crash the driver.
//
// An event is a flag that the stream writes in pinned memory, as CUDA's own cost three driver calls
// for each look. Calls that a graph capture forbids are made in CUDA's relaxed mode, or they would
// break another thread's capture.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "cuda_reg/async_call.hpp"
#include "cuda_reg/driver.hpp"
#include "cuda_reg/gpu.hpp"

namespace cuda_reg {

using Clock = std::chrono::steady_clock;

/// A stream, and those of its CUDA events that have not yet been seen to complete.
struct GpuStream {
    CUstream handle = nullptr;
    std::deque<GpuEvent*> pending;
    std::uint64_t misses = 0;  // queries that found the oldest not reached
};

/// It is one of CUDA's events, or else a flag to which the stream writes `value`.
struct GpuEvent {
    GpuContext* context;
    CUevent handle = nullptr;
    std::uint32_t* flag = nullptr;
    std::uint32_t value = 0;
    GpuStream* stream = nullptr;
    Gpu::State state = Gpu::State::pending;
    unsigned holders = 0;
    std::uint64_t misses_seen = 0;  // its stream's, at the last poll
    Clock::time_point next_check{};
    Clock::time_point expiry{};  // from when it counts as done
};

/// A stream of ours, with the device memory that launches on it need.
struct GpuQueue {
    GpuStream stream;
    std::byte* scratch = nullptr;  // the tables lie behind it
    std::unordered_map<std::shared_ptr<const Table>, CUdeviceptr> tables;
    std::size_t tables_used = 0;
};

struct Preparation {
    bool has_begun = false;
    bool works = false;
    std::optional<AsyncCall<std::string>> call;  // which returns what went wrong, if anything
    std::string trouble;
};

class GpuContext {
  public:
    Preparation& facility(Gpu::Facility which) {
        return facilities.at(static_cast<std::size_t>(which));
    }

    CUcontext handle = nullptr;
    unsigned long long id = 0;  // tells a reset context from its successor at the same handle
    CUdevice device = 0;
    std::array<Preparation, 2> facilities;

    /// Each thread's own default stream. It follows the legacy one, which we never touch: that
    /// would break any graph capture on a blocking stream.
    std::map<std::thread::id, GpuStream> defaults;
    /// A blocking stream of ours. It stands in for a thread's default stream while that one is
    /// being captured.
    GpuStream order;
    std::array<GpuQueue, 3> queues;  // by Toward
    /// For copy_now(), whose caller holds this mutex in place of the Gpu's.
    GpuQueue waited;
    std::mutex waiting_mutex;

    std::deque<GpuEvent> events;
    std::vector<GpuEvent*> spare_events;
    std::vector<GpuEvent*> spare_flags;
    std::deque<GpuEvent*> abandoned;  // flags that have been released, and are yet to be written
    std::span<std::uint32_t> flags;
    CUdeviceptr flags_on_device = 0;
    std::size_t flags_used = 0;
    Clock::time_point next_check{};

    CUfunction kernel = nullptr;
    Allocation workspace{};  // of all queues

    std::atomic<bool> is_synchronous = false;  // it has CU_CTX_SYNC_MEMOPS
    std::atomic<Clock::time_point> copies_land_by{};
};

class CudaGpu final : public Gpu {
  public:
    explicit CudaGpu(Driver driver) : cu_(std::move(driver)) {}
    CudaGpu(const CudaGpu&) = delete;
    CudaGpu& operator=(const CudaGpu&) = delete;
    ~CudaGpu() override;

    [[nodiscard]] const std::string& missing_calls() const noexcept override { return cu_.missing; }
    GpuContext* owner(const void* address) noexcept override;
    Extent extent_of(const void* address) noexcept override;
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
    std::optional<bool> uses_hmm() noexcept override;
    bool register_host(GpuContext& context, void* base, std::size_t size) noexcept override;
    bool is_registered(void* base) noexcept override;
    void unregister_host(void* base) noexcept override;

    State prepare(GpuContext& context, Facility facility) noexcept override;
    std::string trouble_with(GpuContext& context, Facility facility) const override;
    void await_preparations() noexcept override;

    void keep_copies_synchronous() noexcept override { keeps_copies_synchronous_ = true; }
    [[nodiscard]] bool must_follow_kernels(const GpuContext& context) const noexcept override {
        return !keeps_copies_synchronous_ || Clock::now() < context.copies_land_by.load();
    }
    GpuEvent* record_event(GpuContext& context) noexcept override;
    GpuEvent* copy(GpuContext& context, Toward toward, const Work& work) noexcept override;
    State poll(GpuEvent& event) noexcept override;
    void retain(GpuEvent& event) noexcept override;
    void release(GpuEvent& event) noexcept override;
    bool copy_now(GpuContext& context, const Work& work, bool after_kernels) noexcept override;

    std::byte* allocate(GpuContext& context, std::size_t size) noexcept override;
    Allocation allocation_at(const void* address) noexcept override;
    std::optional<IpcHandle> share(GpuContext& context,
                                   const Allocation& allocation) noexcept override;
    std::optional<IpcMapping> open(GpuContext& context, const IpcHandle& handle) noexcept override;
    [[nodiscard]] bool was_already_mapped() const noexcept override {
        return failure_ == CUDA_ERROR_ALREADY_MAPPED;
    }
    void close(GpuContext& context, IpcMapping mapping) noexcept override;
    bool synchronise_copies(GpuContext& context, const void* address) noexcept override;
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
        Allocation range{};
        unsigned shareable = 0;
    };
    struct Known {
        Allocation range;
        bool is_shareable;
        GpuContext* owner;  // null if owner() has not been asked
    };

    static CUdeviceptr pointer(const void* address) {
        return reinterpret_cast<CUdeviceptr>(address);
    }
    Attributes attributes(const void* address) const;
    std::optional<Known> known_at(const void* address) const;
    void remember(const Known& known);
    bool is_mapped_for(const GpuContext& context, const void* address) const;
    void make_copies_synchronous(GpuContext& context, const void* address);
    /// 0 if the driver is too old to know it.
    [[nodiscard]] int attribute(CUdevice device, CUdevice_attribute name) const;
    [[nodiscard]] std::string address_of(CUdevice device) const;
    GpuContext* context_on(int ordinal);
    GpuContext& meet(CUcontext handle);

    [[nodiscard]] bool needs_flush(const GpuContext& context) const;

    /// These three return what went wrong, if anything.
    std::string map_flags(GpuContext& context);
    std::string load_kernel(GpuContext& context);
    std::string check_kernel(GpuContext& context);
    void unmap_flags(GpuContext& context);

    /// Null if it cannot be made.
    GpuStream* have(GpuStream& stream, unsigned flags) const;
    GpuStream* default_stream(GpuContext& context);
    static GpuEvent* spare_flag(GpuContext& context);
    GpuEvent* record(GpuContext& context, GpuStream& stream) const;
    void query(GpuEvent& event);
    void look_at_flag(GpuEvent& event);

    bool start(std::byte* to, const std::byte* from, std::size_t size, CUstream stream) const;
    bool start_at_once(const Rows& rows, CUstream stream) const;
    bool start(const Rows& all, CUstream stream);
    bool start(std::span<const Rows> copies, CUstream stream);
    CUdeviceptr upload(GpuQueue& queue, const std::shared_ptr<const Table>& table) const;
    bool launch(GpuContext& context, GpuQueue& queue, const Packing& packing) const;
    bool launch(GpuContext& context, GpuQueue& queue, std::span<const Packing> packings) const;

    static bool ok(const char* call, CUresult result) {
        if (result != CUDA_SUCCESS) {
            failed_call_ = call;
            failure_ = result;
        }
        return result == CUDA_SUCCESS;
    }

    /// Makes the call in CUDA's relaxed capture mode. While any thread captures a graph, a call
    /// that queries, waits or allocates would otherwise fail, and break that capture.
    template <typename Call>
    auto relaxed(Call call) const {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        cu_.exchange_capture_mode(&mode);
        const auto result = call();
        cu_.exchange_capture_mode(&mode);
        return result;
    }

    /// Makes the call with `wanted` current, and leaves the thread's own context as it was.
    template <typename Call>
    bool inside(CUcontext wanted, Call call) {
        CUcontext before = nullptr;
        cu_.ctx_get_current(&before);
        if (wanted == nullptr || wanted == before) {
            return call();
        }
        if (!ok("cuCtxPushCurrent", cu_.ctx_push_current(wanted))) {
            return false;
        }
        const bool done = call();
        cu_.ctx_pop_current(&before);
        return done;
    }

    /// Does both relaxed() and inside().
    template <typename Call>
    bool beside_captures(CUcontext wanted, Call call) {
        return inside(wanted, [&] { return relaxed(call); });
    }

    Driver cu_;
    mutable std::mutex mutex_;  // for the contexts, with their streams and events
    std::deque<GpuContext> contexts_;
    mutable std::mutex known_mutex_;
    std::map<std::uint64_t, Known> known_;  // by their starts
    std::atomic<bool> keeps_copies_synchronous_ = false;
    static inline thread_local const char* failed_call_ = "";
    static inline thread_local CUresult failure_ = CUDA_SUCCESS;
};

}  // namespace cuda_reg
