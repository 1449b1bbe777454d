// Copies, and the streams and events that order them.
#include <algorithm>

#include "cuda_reg/cuda_gpu.hpp"

namespace cuda_reg {

GpuStream* CudaGpu::have(GpuStream& stream, unsigned flags) const {
    const bool exists =
        stream.handle != nullptr || ok("cuStreamCreate", cu_.stream_create(&stream.handle, flags));
    return exists ? &stream : nullptr;
}

GpuStream* CudaGpu::default_stream(GpuContext& context) {
    GpuStream& own = context.defaults[std::this_thread::get_id()];
    own.handle = CU_STREAM_PER_THREAD;  // NOLINT(performance-no-int-to-ptr): CUDA's macro
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cu_.stream_is_capturing(own.handle, &status);
    return status == CU_STREAM_CAPTURE_STATUS_NONE ? &own : have(context.order, CU_STREAM_DEFAULT);
}

GpuEvent* CudaGpu::record(GpuContext& context, GpuStream& stream) const {
    if (context.spare.empty()) {
        CUevent handle = nullptr;
        if (!ok("cuEventCreate", cu_.event_create(&handle, CU_EVENT_DISABLE_TIMING))) {
            return nullptr;
        }
        context.events.push_back({handle, &context});
        context.spare.push_back(&context.events.back());
    }
    GpuEvent* event = context.spare.back();
    if (!ok("cuEventRecord", cu_.event_record(event->handle, stream.handle))) {
        return nullptr;
    }
    context.spare.pop_back();
    *event = {event->handle, &context, &stream, State::pending, stream.misses};
    stream.pending.push_back(event);
    return event;
}

GpuEvent* CudaGpu::record_event(GpuContext& context) noexcept {
    const std::scoped_lock guard(mutex_);
    GpuEvent* event = nullptr;
    inside(context.handle, [&] {
        GpuStream* stream = default_stream(context);
        return stream != nullptr && (event = record(context, *stream)) != nullptr;
    });
    return event;
}

GpuEvent* CudaGpu::copy(GpuContext& context, Toward toward, std::span<const Rows> copies) noexcept {
    const std::scoped_lock guard(mutex_);
    GpuEvent* event = nullptr;
    inside(context.handle, [&] {
        GpuStream* stream =
            have(context.copies[static_cast<std::size_t>(toward)], CU_STREAM_NON_BLOCKING);
        return stream != nullptr && start_all(copies, stream->handle) &&
               (event = record(context, *stream)) != nullptr;
    });
    return event;
}

Gpu::State CudaGpu::poll(GpuEvent& event) noexcept {
    const std::scoped_lock guard(mutex_);
    GpuStream& stream = *event.stream;
    // If another event's poll has asked since this one's last, that answer will do.
    while (event.state == State::pending &&
           (event.misses_seen == stream.misses || stream.pending.front() == &event)) {
        GpuEvent& oldest = *stream.pending.front();
        const CUresult result = beside_captures([&] { return cu_.event_query(oldest.handle); });
        if (result == CUDA_ERROR_NOT_READY) {
            ++stream.misses;
            break;
        }
        oldest.state = ok("cuEventQuery", result) ? State::done : State::failed;
        stream.pending.pop_front();
    }
    event.misses_seen = stream.misses;
    return event.state;
}

void CudaGpu::release(GpuEvent& event) noexcept {
    const std::scoped_lock guard(mutex_);
    if (event.state == State::pending) {
        std::deque<GpuEvent*>& pending = event.stream->pending;
        pending.erase(std::ranges::find(pending, &event));
    }
    event.context->spare.push_back(&event);
}

/// The driver refuses rows that lie too far apart, or in several allocations.
bool CudaGpu::start_at_once(const Rows& rows, CUstream stream) const {
    const auto describe = [&](auto shape) {
        shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
        shape.srcDevice = pointer(rows.from);
        shape.srcPitch = rows.from_pitch;
        shape.dstDevice = pointer(rows.to);
        shape.dstPitch = rows.to_pitch;
        shape.WidthInBytes = rows.width;
        shape.Height = rows.height;
        return shape;
    };
    if (rows.depth == 1) {
        const CUDA_MEMCPY2D shape = describe(CUDA_MEMCPY2D{});
        return cu_.memcpy_2d_async(&shape, stream) == CUDA_SUCCESS;
    }
    CUDA_MEMCPY3D shape = describe(CUDA_MEMCPY3D{});
    shape.srcHeight = rows.from_plane_pitch / rows.from_pitch;
    shape.dstHeight = rows.to_plane_pitch / rows.to_pitch;
    shape.Depth = rows.depth;
    return cu_.memcpy_3d_async(&shape, stream) == CUDA_SUCCESS;
}

bool CudaGpu::start_all(std::span<const Rows> copies, CUstream stream) {
    const auto start = [&](std::byte* to, const std::byte* from, std::size_t size) {
        return ok("cuMemcpyAsync", cu_.memcpy_async(pointer(to), pointer(from), size, stream));
    };
    return std::ranges::all_of(copies, [&](const Rows& rows) {
        return (rows.height > 1 && start_at_once(rows, stream)) || rows.all_blocks(start);
    });
}

bool CudaGpu::copy_now(GpuContext& context, std::span<const Rows> copies,
                       bool after_kernels) noexcept {
    return inside(context.handle, [&] {
        std::unique_lock guard(mutex_);
        const GpuStream* stream = after_kernels ? default_stream(context)
                                                : have(context.copies[0], CU_STREAM_NON_BLOCKING);
        guard.unlock();
        return stream != nullptr && start_all(copies, stream->handle) &&
               ok("cuStreamSynchronize", cu_.stream_synchronize(stream->handle));
    });
}

}  // namespace cuda_reg
