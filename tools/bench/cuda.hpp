// The few CUDA driver calls that a program needs to own device memory, found at run time so that it
// builds with no toolkit and runs with no GPU.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace vrdma::bench::cuda {

/// Null if the driver has no such function. Throws std::runtime_error if there is no driver.
inline void* find(const char* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (library == nullptr) {
        throw std::runtime_error(
            "device buffers need NVIDIA's driver, and libcuda.so.1 was not found");
    }
    return dlsym(library, name);
}

/// The arguments must have the driver's own types. Throws std::runtime_error.
template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(find(name));
    const int result = function != nullptr ? function(arguments...) : -1;
    if (result != 0) {
        const char* error = "unknown";
        reinterpret_cast<int (*)(int, const char**)>(find("cuGetErrorName"))(result, &error);
        throw std::runtime_error(std::string(name) + " returned " +
                                 (error != nullptr ? error : std::to_string(result)));
    }
}

inline int gpu_count() {
    int count = 0;
    call("cuInit", 0U);
    call("cuDeviceGetCount", &count);
    return count;
}

/// Makes that GPU's primary context the calling thread's.
inline void select_gpu(int ordinal) {
    if (const int count = gpu_count(); ordinal >= count) {
        throw std::runtime_error("there is no GPU " + std::to_string(ordinal) +
                                 ": this rank sees " + std::to_string(count) + ", numbered from 0");
    }
    int device = 0;
    void* context = nullptr;
    call("cuDeviceGet", &device, ordinal);
    call("cuDevicePrimaryCtxRetain", &context, device);
    call("cuCtxSetCurrent", context);
}

}  // namespace vrdma::bench::cuda
