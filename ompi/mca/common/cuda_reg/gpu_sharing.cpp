// Letting other processes and RDMA devices into device memory.
#include <bit>

#include "cuda_reg/cuda_gpu.hpp"

namespace cuda_reg {

std::byte* CudaGpu::allocate(GpuContext& context, std::size_t size) noexcept {
    CUdeviceptr address = 0;
    inside(context.handle, [&] { return ok("cuMemAlloc", cu_.mem_alloc(&address, size)); });
    return std::bit_cast<std::byte*>(address);
}

void CudaGpu::deallocate(void* base) noexcept {
    inside(attributes(base).context, [&] { return ok("cuMemFree", cu_.mem_free(pointer(base))); });
}

Allocation CudaGpu::allocation_at(const void* address) noexcept {
    Allocation found{};
    unsigned shareable = 0;  // which pools, mappings and managed memory are not
    std::array names{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                     CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
    std::array<void*, names.size()> slots{&found.id, &found.base, &found.size, &shareable};
    const CUresult result =
        cu_.pointer_get_attributes(names.size(), names.data(), slots.data(), pointer(address));
    return result == CUDA_SUCCESS && shareable != 0 ? found : Allocation{};
}

std::optional<IpcHandle> CudaGpu::share(GpuContext& context,
                                        const Allocation& allocation) noexcept {
    CUipcMemHandle handle{};
    const bool done = inside(context.handle, [&] {
        return ok("cuIpcGetMemHandle", cu_.ipc_get_mem_handle(&handle, allocation.base));
    });
    return done ? std::optional(std::bit_cast<IpcHandle>(handle)) : std::nullopt;
}

std::optional<IpcMapping> CudaGpu::open(GpuContext& context, const IpcHandle& handle) noexcept {
    CUdeviceptr address = 0;
    const bool done = inside(context.handle, [&] {
        return ok("cuIpcOpenMemHandle",
                  cu_.ipc_open_mem_handle(&address, std::bit_cast<CUipcMemHandle>(handle),
                                          CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    });
    auto* base = std::bit_cast<std::byte*>(address);
    return done ? std::optional(IpcMapping{base, attributes(base).id}) : std::nullopt;
}

void CudaGpu::close(GpuContext& context, IpcMapping mapping) noexcept {
    const Attributes found = attributes(mapping.base);
    if (found.type == CU_MEMORYTYPE_DEVICE && found.id == mapping.id) {
        inside(context.handle,
               [&] { return cu_.ipc_close_mem_handle(pointer(mapping.base)) == CUDA_SUCCESS; });
    }
}

bool CudaGpu::synchronise_copies(GpuContext& context, const Allocation& allocation) noexcept {
    const unsigned on = 1;
    return inside(context.handle, [&] {
        return ok(
            "cuPointerSetAttribute",
            cu_.pointer_set_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, allocation.base));
    });
}

int CudaGpu::export_dma_buf(GpuContext& context, void* base, std::size_t size) noexcept {
    int descriptor = -1;
    const bool done = cu_.mem_get_handle_for_address_range != nullptr &&
                      attribute(context.device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0 &&
                      inside(context.handle, [&] {
                          return cu_.mem_get_handle_for_address_range(
                                     &descriptor, pointer(base), size,
                                     CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS;
                      });
    return done ? descriptor : -1;
}

bool CudaGpu::needs_flush(const GpuContext& context) const {
    return attribute(context.device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
           CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

bool CudaGpu::orders_rdma_writes(GpuContext& context) noexcept {
    const unsigned ways =
        attribute(context.device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    return !needs_flush(context) || (cu_.flush_rdma_writes != nullptr &&
                                     (ways & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0);
}

bool CudaGpu::flush(GpuContext& context) noexcept {
    return !needs_flush(context) || inside(context.handle, [&] {
        return ok("cuFlushGPUDirectRDMAWrites",
                  cu_.flush_rdma_writes(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
    });
}

}  // namespace cuda_reg
