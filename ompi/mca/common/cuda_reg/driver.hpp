// The CUDA driver calls that cuda_reg makes, found at run time.
#pragma once

#include <cuda.h>

#include <optional>

namespace cuda_reg {

struct Driver {
    /// Empty where libcuda.so.1 is absent or lacks a call.
    static std::optional<Driver> load() noexcept;

    decltype(&cuGetErrorName) get_error_name;
    decltype(&cuPointerGetAttributes) pointer_get_attributes;
    decltype(&cuCtxGetCurrent) ctx_get_current;
    decltype(&cuCtxGetDevice) ctx_get_device;
    decltype(&cuDeviceGetPCIBusId) device_get_pci_bus_id;
    decltype(&cuCtxPushCurrent) ctx_push_current;
    decltype(&cuCtxPopCurrent) ctx_pop_current;
    decltype(&cuMemHostRegister) mem_host_register;
    decltype(&cuMemHostUnregister) mem_host_unregister;
    decltype(&cuStreamCreate) stream_create;
    decltype(&cuMemcpyAsync) memcpy_async;
    decltype(&cuEventCreate) event_create;
    decltype(&cuEventRecord) event_record;
    decltype(&cuEventQuery) event_query;
    /// cuCtxGetId; null before CUDA 12.
    CUresult (*ctx_get_id)(CUcontext, unsigned long long*);
};

}  // namespace cuda_reg
