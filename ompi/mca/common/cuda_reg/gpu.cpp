// Which GPU owns an address, the program's contexts and devices, and page-locked host memory.
#include "cuda_reg/cuda_gpu.hpp"
#include "parsing/text.hpp"

namespace cuda_reg {

std::unique_ptr<Gpu> Gpu::load() {
    const auto driver = Driver::load();
    return driver ? std::make_unique<CudaGpu>(*driver) : nullptr;
}

CudaGpu::Attributes CudaGpu::attributes(const void* address) const {
    Attributes found;
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,
                     CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_BUFFER_ID};
    std::array<void*, names.size()> slots{&found.type, &found.context, &found.managed,
                                          &found.ordinal, &found.id};
    const CUresult result =
        cu_.pointer_get_attributes(names.size(), names.data(), slots.data(), pointer(address));
    return result == CUDA_SUCCESS ? found : Attributes{};
}

GpuContext* CudaGpu::owner(const void* address) noexcept {
    const Attributes found = attributes(address);
    if (found.type != CU_MEMORYTYPE_DEVICE && found.managed == 0) {
        return nullptr;
    }
    return &meet(found.context != nullptr ? found.context : context_on(found.ordinal));
}

/// Pools and mappings belong to a device and to no context.
CUcontext CudaGpu::context_on(int ordinal) const {
    CUcontext context = nullptr;
    CUdevice wanted = 0;
    CUdevice present = 0;
    cu_.ctx_get_current(&context);
    if (cu_.device_get(&wanted, ordinal) != CUDA_SUCCESS ||
        (cu_.ctx_get_device(&present) == CUDA_SUCCESS && present == wanted)) {
        return context;
    }
    // To retain a primary context that is not active would be to make it.
    unsigned flags = 0;
    int active = 0;
    cu_.primary_ctx_get_state(wanted, &flags, &active);
    if (active != 0 && cu_.primary_ctx_retain(&context, wanted) == CUDA_SUCCESS) {
        cu_.primary_ctx_release(wanted);
    }
    return context;
}

GpuContext* CudaGpu::current() noexcept {
    // A context stays current after cudaDeviceReset. Asking for its version shows that it is dead.
    CUcontext handle = nullptr;
    unsigned version = 0;
    const bool alive = cu_.ctx_get_current(&handle) == CUDA_SUCCESS && handle != nullptr &&
                       cu_.ctx_get_api_version(handle, &version) == CUDA_SUCCESS;
    return alive ? &meet(handle) : nullptr;
}

GpuContext& CudaGpu::meet(CUcontext handle) {
    unsigned long long id = 0;
    if (cu_.ctx_get_id != nullptr && handle != nullptr) {
        cu_.ctx_get_id(handle, &id);
    }
    const std::scoped_lock guard(mutex_);
    for (GpuContext& known : contexts_) {
        if (known.handle == handle && known.id == id) {
            return known;
        }
    }
    GpuContext& added = contexts_.emplace_back();
    added.handle = handle;
    added.id = id;
    inside(handle, [&] { return cu_.ctx_get_device(&added.device) == CUDA_SUCCESS; });
    return added;
}

int CudaGpu::attribute(CUdevice device, CUdevice_attribute name) const {
    int value = 0;
    return cu_.device_get_attribute(&value, name, device) == CUDA_SUCCESS ? value : 0;
}

std::string CudaGpu::address_of(CUdevice device) const {
    std::array<char, 32> address{};
    cu_.device_get_pci_bus_id(address.data(), address.size() - 1, device);
    return parsing::tidy(address.data());
}

std::optional<std::vector<GpuDescription>> CudaGpu::list() {
    int count = 0;
    if (!ok("cuInit", cu_.init(0)) || !ok("cuDeviceGetCount", cu_.device_get_count(&count))) {
        return std::nullopt;
    }
    std::vector<GpuDescription> gpus;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
        CUdevice device = 0;
        std::array<char, 256> name{};
        cu_.device_get(&device, ordinal);
        cu_.device_get_name(name.data(), name.size() - 1, device);
        gpus.push_back({name.data(), address_of(device),
                        attribute(device, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0,
                        attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
                        attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0});
    }
    return gpus;
}

bool CudaGpu::register_host(GpuContext& context, void* base, std::size_t size) noexcept {
    return inside(context.handle, [&] {
        return ok("cuMemHostRegister",
                  cu_.mem_host_register(base, size, CU_MEMHOSTREGISTER_PORTABLE));
    });
}

bool CudaGpu::is_registered(void* base) noexcept {
    return attributes(base).type == CU_MEMORYTYPE_HOST;
}

void CudaGpu::unregister_host(void* base) noexcept {
    // While the range is registered, the context that did so is alive.
    const Attributes found = attributes(base);
    if (found.type == CU_MEMORYTYPE_HOST) {
        inside(found.context, [&] { return cu_.mem_host_unregister(base) == CUDA_SUCCESS; });
    }
}

std::string CudaGpu::last_failure() const {
    if (failure_ == CUDA_ERROR_NOT_FOUND && cu_.missing.find(failed_call_) != std::string::npos) {
        return "the driver has no " + std::string(failed_call_);
    }
    const char* name = nullptr;
    cu_.get_error_name(failure_, &name);
    return std::string(failed_call_) + " returned " +
           (name != nullptr ? name : std::to_string(failure_));
}

}  // namespace cuda_reg
