// The Gpu interface on CUDA's driver. Streams and events are never destroyed: they go with their
// context, which the program may have ended, and then any use of them can crash the driver.
#include "cuda_reg/gpu.hpp"

#include <array>
#include <deque>
#include <vector>

#include "cuda_reg/driver.hpp"
#include "cuda_reg/text.hpp"

namespace cuda_reg {

struct GpuEvent {
    CUevent handle;
    GpuContext* context;
};

class GpuContext {
  public:
    CUcontext handle = nullptr;
    unsigned long long id = 0;  // tells a reset context from its successor at the same handle
    /// Blocking, as Open MPI's copy stream is, so it follows the default stream and no other.
    /// It carries only events: a copy here would queue behind kernels launched later.
    CUstream order = nullptr;
    std::array<CUstream, 2> copies{};  // by Toward, so that both directions run at once
    std::deque<GpuEvent> events;
    std::vector<GpuEvent*> spare;
};

namespace {

CUdeviceptr pointer(const void* address) {
    return reinterpret_cast<CUdeviceptr>(address);
}

class CudaGpu final : public Gpu {
  public:
    explicit CudaGpu(const Driver& driver) : cu_(driver) {}

    GpuContext* owner(const void* address) noexcept override {
        auto [type, handle, managed] = attributes(address);
        if (type != CU_MEMORYTYPE_DEVICE && managed == 0) {
            return nullptr;
        }
        if (handle == nullptr) {  // pools and mappings belong to no context
            cu_.ctx_get_current(&handle);
        }
        unsigned long long id = 0;
        if (cu_.ctx_get_id != nullptr && handle != nullptr) {
            cu_.ctx_get_id(handle, &id);
        }
        for (GpuContext& known : contexts_) {
            if (known.handle == handle && known.id == id) {
                return &known;
            }
        }
        GpuContext& added = contexts_.emplace_back();
        added.handle = handle;
        added.id = id;
        return &added;
    }

    [[nodiscard]] std::uint64_t contexts_seen() const noexcept override { return contexts_.size(); }

    bool has_current_context() noexcept override {
        CUcontext current = nullptr;
        return cu_.ctx_get_current(&current) == CUDA_SUCCESS && current != nullptr;
    }

    std::string pci_address() override {
        CUdevice device = 0;
        std::array<char, 32> address{};
        if (has_current_context() && cu_.ctx_get_device(&device) == CUDA_SUCCESS) {
            cu_.device_get_pci_bus_id(address.data(), address.size() - 1, device);
        }
        return tidy(address.data());
    }

    bool register_host(GpuContext* context, void* base, std::size_t size) noexcept override {
        return inside(context, [&] {
            return ok("cuMemHostRegister",
                      cu_.mem_host_register(base, size, CU_MEMHOSTREGISTER_PORTABLE));
        });
    }

    bool is_registered(void* base) noexcept override {
        return attributes(base).type == CU_MEMORYTYPE_HOST;
    }

    void unregister_host(void* base) noexcept override {
        // While the range is registered, the context that did so is alive.
        const Attributes found = attributes(base);
        if (found.type == CU_MEMORYTYPE_HOST) {
            inside(found.context, [&] { return cu_.mem_host_unregister(base) == CUDA_SUCCESS; });
        }
    }

    GpuEvent* mark(GpuContext& context) noexcept override {
        GpuEvent* event = nullptr;
        inside(&context, [&] {
            return have(context.order, CU_STREAM_DEFAULT) && record(context, context.order, event);
        });
        return event;
    }

    GpuEvent* copy(GpuContext& context, Toward toward, void* to, const void* from,
                   std::size_t size) noexcept override {
        CUstream& stream = context.copies[static_cast<std::size_t>(toward)];
        GpuEvent* event = nullptr;
        inside(&context, [&] {
            return have(stream, CU_STREAM_NON_BLOCKING) &&
                   ok("cuMemcpyAsync",
                      cu_.memcpy_async(pointer(to), pointer(from), size, stream)) &&
                   record(context, stream, event);
        });
        return event;
    }

    State poll(GpuEvent& event) noexcept override {
        const CUresult result = cu_.event_query(event.handle);
        if (result == CUDA_ERROR_NOT_READY) {
            return State::pending;
        }
        return ok("cuEventQuery", result) ? State::done : State::failed;
    }

    void release(GpuEvent& event) noexcept override { event.context->spare.push_back(&event); }

    [[nodiscard]] std::string last_failure() const override {
        const char* name = nullptr;
        cu_.get_error_name(failure_, &name);
        return std::string(failed_call_) + " returned " +
               (name != nullptr ? name : std::to_string(failure_));
    }

  private:
    struct Attributes {
        unsigned type = 0;
        CUcontext context = nullptr;
        unsigned managed = 0;
    };

    /// All zero for memory that CUDA does not know, and before the program has initialised CUDA.
    Attributes attributes(const void* address) const {
        Attributes found;
        std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                         CU_POINTER_ATTRIBUTE_IS_MANAGED};
        std::array<void*, 3> slots{&found.type, &found.context, &found.managed};
        const CUresult result =
            cu_.pointer_get_attributes(names.size(), names.data(), slots.data(), pointer(address));
        return result == CUDA_SUCCESS ? found : Attributes{};
    }

    bool ok(const char* call, CUresult result) {
        if (result != CUDA_SUCCESS) {
            failed_call_ = call;
            failure_ = result;
        }
        return result == CUDA_SUCCESS;
    }

    /// Runs `work` with `wanted` current, and leaves the thread's own context as it was.
    template <typename Work>
    bool inside(CUcontext wanted, Work work) {
        CUcontext current = nullptr;
        cu_.ctx_get_current(&current);
        if (wanted == nullptr || wanted == current) {
            return work();
        }
        if (!ok("cuCtxPushCurrent", cu_.ctx_push_current(wanted))) {
            return false;
        }
        const bool done = work();
        cu_.ctx_pop_current(&current);
        return done;
    }

    template <typename Work>
    bool inside(GpuContext* context, Work work) {
        return inside(context != nullptr ? context->handle : nullptr, work);
    }

    bool have(CUstream& stream, unsigned flags) {
        return stream != nullptr || ok("cuStreamCreate", cu_.stream_create(&stream, flags));
    }

    bool record(GpuContext& context, CUstream stream, GpuEvent*& recorded) {
        if (context.spare.empty()) {
            CUevent handle = nullptr;
            if (!ok("cuEventCreate", cu_.event_create(&handle, CU_EVENT_DISABLE_TIMING))) {
                return false;
            }
            context.events.push_back({handle, &context});
            context.spare.push_back(&context.events.back());
        }
        if (!ok("cuEventRecord", cu_.event_record(context.spare.back()->handle, stream))) {
            return false;
        }
        recorded = context.spare.back();
        context.spare.pop_back();
        return true;
    }

    Driver cu_;
    std::deque<GpuContext> contexts_;
    const char* failed_call_ = "";
    CUresult failure_ = CUDA_SUCCESS;
};

}  // namespace

std::unique_ptr<Gpu> Gpu::load() {
    const auto driver = Driver::load();
    return driver ? std::make_unique<CudaGpu>(*driver) : nullptr;
}

}  // namespace cuda_reg
