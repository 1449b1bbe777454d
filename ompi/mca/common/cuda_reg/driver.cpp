#include "cuda_reg/driver.hpp"

#include <dlfcn.h>

namespace cuda_reg {

std::optional<Driver> Driver::load() noexcept {
    // Never closed: the driver's threads and the program's contexts outlive us.
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (library == nullptr) {
        return std::nullopt;
    }
    const auto find = [library]<typename Function>(Function*& slot, const char* name) {
        slot = reinterpret_cast<Function*>(dlsym(library, name));
        return slot != nullptr;
    };
    Driver driver{};
    find(driver.ctx_get_id, "cuCtxGetId");
    // The _v2 names are those that cuda.h's macros choose.
    const bool complete =
        find(driver.get_error_name, "cuGetErrorName") &&
        find(driver.pointer_get_attributes, "cuPointerGetAttributes") &&
        find(driver.ctx_get_current, "cuCtxGetCurrent") &&
        find(driver.ctx_get_device, "cuCtxGetDevice") &&
        find(driver.device_get_pci_bus_id, "cuDeviceGetPCIBusId") &&
        find(driver.ctx_push_current, "cuCtxPushCurrent_v2") &&
        find(driver.ctx_pop_current, "cuCtxPopCurrent_v2") &&
        find(driver.mem_host_register, "cuMemHostRegister_v2") &&
        find(driver.mem_host_unregister, "cuMemHostUnregister") &&
        find(driver.stream_create, "cuStreamCreate") &&
        find(driver.memcpy_async, "cuMemcpyAsync") && find(driver.event_create, "cuEventCreate") &&
        find(driver.event_record, "cuEventRecord") && find(driver.event_query, "cuEventQuery");
    return complete ? std::optional(driver) : std::nullopt;
}

}  // namespace cuda_reg
