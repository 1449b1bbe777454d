// Copies, and the streams and events that order them.
#include <algorithm>

#include "cuda_reg/cuda_gpu.hpp"

namespace cuda_reg {

bool CudaGpu::have(CUstream& stream, unsigned flags) {
    return stream != nullptr || ok("cuStreamCreate", cu_.stream_create(&stream, flags));
}

bool CudaGpu::record(GpuContext& context, CUstream stream, GpuEvent*& recorded) {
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

bool CudaGpu::is_idle(GpuContext& context) noexcept {
    return inside(context.handle, [&] { return cu_.stream_query(nullptr) == CUDA_SUCCESS; });
}

GpuEvent* CudaGpu::mark(GpuContext& context) noexcept {
    GpuEvent* event = nullptr;
    inside(context.handle, [&] {
        return have(context.order, CU_STREAM_DEFAULT) && record(context, context.order, event);
    });
    return event;
}

GpuEvent* CudaGpu::copy(GpuContext& context, Toward toward, void* to, const void* from,
                        std::size_t size) noexcept {
    CUstream& stream = context.copies[static_cast<std::size_t>(toward)];
    GpuEvent* event = nullptr;
    inside(context.handle, [&] {
        return have(stream, CU_STREAM_NON_BLOCKING) &&
               start({static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size},
                     stream) &&
               record(context, stream, event);
    });
    return event;
}

Gpu::State CudaGpu::poll(GpuEvent& event) noexcept {
    const CUresult result = cu_.event_query(event.handle);
    if (result == CUDA_ERROR_NOT_READY) {
        return State::pending;
    }
    return ok("cuEventQuery", result) ? State::done : State::failed;
}

bool CudaGpu::start(const Rows& rows, CUstream stream) {
    if (rows.height > 1) {
        CUDA_MEMCPY2D shape{};
        shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
        shape.srcDevice = pointer(rows.from);
        shape.srcPitch = rows.from_pitch;
        shape.dstDevice = pointer(rows.to);
        shape.dstPitch = rows.to_pitch;
        shape.WidthInBytes = rows.width;
        shape.Height = rows.height;
        // It refuses rows that lie too far apart, or in several allocations.
        if (cu_.memcpy_2d_async(&shape, stream) == CUDA_SUCCESS) {
            return true;
        }
    }
    for (std::size_t row = 0; row < rows.height; ++row) {
        if (!ok("cuMemcpyAsync",
                cu_.memcpy_async(pointer(rows.to + row * rows.to_pitch),
                                 pointer(rows.from + row * rows.from_pitch), rows.width, stream))) {
            return false;
        }
    }
    return true;
}

bool CudaGpu::copy_now(GpuContext& context, std::span<const Rows> copies) noexcept {
    return inside(context.handle, [&] {
        return have(context.order, CU_STREAM_DEFAULT) &&
               std::ranges::all_of(copies,
                                   [&](const Rows& rows) { return start(rows, context.order); }) &&
               ok("cuStreamSynchronize", cu_.stream_synchronize(context.order));
    });
}

}  // namespace cuda_reg
