// The stand-in's devices and contexts.
#include "doubles/libcuda/machine.hpp"

using namespace standin;

namespace {

template <typename T, typename Value>
CUresult answer(T* slot, Value value) {
    *slot = value;
    return CUDA_SUCCESS;
}

CUresult on_device(const char* function, CUdevice device,
                   const std::function<CUresult(CUctx_st&)>& body) {
    return enter(function, Needs::init, [&](Machine& m) {
        const auto index = static_cast<std::size_t>(device);
        return index < m.contexts.size() ? body(m.contexts[index]) : CUDA_ERROR_INVALID_DEVICE;
    });
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** name) {
    static const std::map<CUresult, const char*> names{
        {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
        {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
        {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
        {CUDA_ERROR_UNKNOWN, "CUDA_ERROR_UNKNOWN"}};
    *name = names.contains(error) ? names.at(error) : nullptr;
    return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned /*flags*/) {
    return enter("cuInit", Needs::nothing, [](Machine& m) { return answer(&m.initialised, true); });
}

CUresult cuDeviceGetCount(int* count) {
    return enter("cuDeviceGetCount", Needs::init,
                 [&](Machine& m) { return answer(count, static_cast<int>(m.contexts.size())); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return on_device("cuDeviceGet", ordinal, [&](CUctx_st&) { return answer(device, ordinal); });
}

CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
    return on_device("cuDeviceGetPCIBusId", device, [&](CUctx_st&) {
        std::snprintf(address, size, "0000:%XA:00.0", 0xA + device);
        return CUDA_SUCCESS;
    });
}

/// No optional feature is modelled.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute /*attribute*/, CUdevice device) {
    return on_device("cuDeviceGetAttribute", device, [&](CUctx_st&) { return answer(value, 0); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return on_device("cuDevicePrimaryCtxRetain", device, [&](CUctx_st& primary) {
        primary.id += primary.active ? 0 : 1;
        primary.active = true;
        return answer(context, &primary);
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return enter("cuCtxGetCurrent", Needs::init,
                 [&](Machine&) { return answer(context, current()); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return enter("cuCtxPushCurrent", Needs::init, [&](Machine&) {
        if (context == nullptr || !context->active) {
            return CUDA_ERROR_INVALID_CONTEXT;
        }
        context_stack().push_back(context);
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return enter("cuCtxPopCurrent", Needs::context, [&](Machine&) {
        *context = current();
        context_stack().pop_back();
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return enter("cuCtxSetCurrent", Needs::init, [&](Machine&) {
        if (!context_stack().empty()) {
            context_stack().pop_back();
        }
        if (context != nullptr) {
            context_stack().push_back(context);
        }
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxGetDevice(CUdevice* device) {
    return enter("cuCtxGetDevice", Needs::context,
                 [&](Machine&) { return answer(device, current()->device); });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
    return enter("cuCtxGetId", Needs::init, [&](Machine& m) {
        return answer(id, context->id * m.contexts.size() + context->device);
    });
}

CUresult cuCtxSynchronize() {
    return enter("cuCtxSynchronize", Needs::context, [](Machine& m) {
        ++m.counts.waits;
        m.run_all();
        return CUDA_SUCCESS;
    });
}
