// Learning that a stream has reached a point. Where it can, the GPU writes a flag in host memory,
// and looking at that takes no driver call. Otherwise we record one of CUDA's events, and query it.
#include <sys/mman.h>

#include <algorithm>

#include "cuda_reg/cuda_gpu.hpp"

namespace cuda_reg {
namespace {

constexpr std::size_t flag_count = 16'384;
constexpr std::size_t flags_size = flag_count * sizeof(std::uint32_t);
// A GPU that has failed writes no flag, so the driver is asked this often while one is awaited.
constexpr std::chrono::milliseconds between_checks(100);

bool is_raised(const GpuEvent& event) {
    return std::atomic_ref(*event.flag).load(std::memory_order_acquire) == event.value;
}

}  // namespace

std::string CudaGpu::map_flags(GpuContext& context) {
    void* memory =
        mmap(nullptr, flags_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        return "there is no memory for them";
    }
    madvise(memory, flags_size, MADV_DONTFORK);
    context.flags = {static_cast<std::uint32_t*>(memory), flag_count};
    const std::scoped_lock guard(context.waiting_mutex);
    const bool works =
        cu_.stream_write_value != nullptr && beside_captures(context.handle, [&] {
            const GpuStream* stream = have(context.waited.stream, CU_STREAM_NON_BLOCKING);
            return stream != nullptr &&
                   ok("cuMemHostRegister",
                      cu_.mem_host_register(memory, flags_size, CU_MEMHOSTREGISTER_DEVICEMAP)) &&
                   ok("cuMemHostGetDevicePointer",
                      cu_.mem_host_get_device_pointer(&context.flags_on_device, memory, 0)) &&
                   ok("cuStreamWriteValue32",
                      cu_.stream_write_value(stream->handle, context.flags_on_device, 1, 0)) &&
                   ok("cuStreamSynchronize", cu_.stream_synchronize(stream->handle));
        });
    return works && std::exchange(context.flags.front(), 0) == 1 ? "" : "the GPU writes none";
}

void CudaGpu::unmap_flags(GpuContext& context) {
    if (!context.flags.empty()) {
        unregister_host(context.flags.data());
        munmap(context.flags.data(), flags_size);
    }
}

GpuStream* CudaGpu::have(GpuStream& stream, unsigned flags) const {
    // Our kernel should not queue behind the program's. CUDA takes this for its highest priority.
    constexpr int priority = -1000;
    const bool exists =
        stream.handle != nullptr ||
        ok("cuStreamCreateWithPriority", cu_.stream_create(&stream.handle, flags, priority));
    return exists ? &stream : nullptr;
}

GpuStream* CudaGpu::default_stream(GpuContext& context) {
    GpuStream& own = context.defaults[std::this_thread::get_id()];
    own.handle = CU_STREAM_PER_THREAD;  // NOLINT(performance-no-int-to-ptr): CUDA's macro
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cu_.stream_is_capturing(own.handle, &status);
    return status == CU_STREAM_CAPTURE_STATUS_NONE ? &own : have(context.order, CU_STREAM_DEFAULT);
}

/// Null if there is no flag to be had.
GpuEvent* CudaGpu::spare_flag(GpuContext& context) {
    for (auto& abandoned = context.abandoned; !abandoned.empty() && is_raised(*abandoned.front());
         abandoned.pop_front()) {
        context.spare_flags.push_back(abandoned.front());
    }
    if (context.spare_flags.empty() && context.facility(Facility::flags).works &&
        context.flags_used < context.flags.size()) {
        context.events.push_back({&context, nullptr, &context.flags[context.flags_used++]});
        context.spare_flags.push_back(&context.events.back());
    }
    return context.spare_flags.empty() ? nullptr : context.spare_flags.back();
}

GpuEvent* CudaGpu::record(GpuContext& context, GpuStream& stream) const {
    GpuEvent* event = spare_flag(context);
    if (event != nullptr) {
        const CUdeviceptr address =
            context.flags_on_device + (pointer(event->flag) - pointer(context.flags.data()));
        if (!ok("cuStreamWriteValue32",
                cu_.stream_write_value(stream.handle, address, ++event->value, 0))) {
            return nullptr;
        }
        context.spare_flags.pop_back();
        event->next_check = Clock::now() + between_checks;
    } else {
        if (CUevent handle = nullptr; context.spare_events.empty()) {
            if (!ok("cuEventCreate", cu_.event_create(&handle, CU_EVENT_DISABLE_TIMING))) {
                return nullptr;
            }
            context.spare_events.push_back(
                &context.events.emplace_back(GpuEvent{&context, handle}));
        }
        event = context.spare_events.back();
        if (!ok("cuEventRecord", cu_.event_record(event->handle, stream.handle))) {
            return nullptr;
        }
        context.spare_events.pop_back();
        event->misses_seen = stream.misses;
        stream.pending.push_back(event);
    }
    event->stream = &stream;
    event->state = State::pending;
    event->holders = 1;
    event->expiry = Clock::time_point::max();
    return event;
}

GpuEvent* CudaGpu::record_event(GpuContext& context) noexcept {
    GpuEvent* event = copy(context, Toward::after_kernels, {});
    if (event != nullptr && keeps_copies_synchronous_) {
        event->expiry = context.copies_land_by;
    }
    return event;
}

void CudaGpu::query(GpuEvent& event) {
    GpuStream& stream = *event.stream;
    // If another event's poll has asked since this one's last, that answer will do.
    while (event.state == State::pending &&
           (event.misses_seen == stream.misses || stream.pending.front() == &event)) {
        GpuEvent& oldest = *stream.pending.front();
        const CUresult result = relaxed([&] { return cu_.event_query(oldest.handle); });
        if (result == CUDA_ERROR_NOT_READY) {
            ++stream.misses;
            break;
        }
        oldest.state = ok("cuEventQuery", result) ? State::done : State::failed;
        stream.pending.pop_front();
    }
    event.misses_seen = stream.misses;
}

/// After a fault, CUDA gives its error for any stream of the context.
void CudaGpu::look_at_flag(GpuEvent& event) {
    GpuContext& context = *event.context;
    if (is_raised(event)) {
        event.state = State::done;
        return;
    }
    const Clock::time_point now = Clock::now();
    if (now >= std::max(event.next_check, context.next_check)) {
        const bool is_sound = beside_captures(context.handle, [&] {
            const CUresult result = cu_.stream_query(context.waited.stream.handle);
            return result == CUDA_ERROR_NOT_READY || ok("cuStreamQuery", result);
        });
        event.state = is_sound ? State::pending : State::failed;
        context.next_check = is_sound ? now + between_checks : now;
    }
}

Gpu::State CudaGpu::poll(GpuEvent& event) noexcept {
    const std::scoped_lock guard(mutex_);
    if (event.state == State::pending) {
        event.flag != nullptr ? look_at_flag(event) : query(event);
    }
    const bool has_expired = event.state == State::pending &&
                             event.expiry != Clock::time_point::max() &&
                             Clock::now() > event.expiry;
    return has_expired ? State::done : event.state;
}

void CudaGpu::retain(GpuEvent& event) noexcept {
    const std::scoped_lock guard(mutex_);
    ++event.holders;
}

void CudaGpu::release(GpuEvent& event) noexcept {
    const std::scoped_lock guard(mutex_);
    GpuContext& context = *event.context;
    if (--event.holders > 0) {
        return;
    }
    if (event.flag == nullptr) {
        if (event.state == State::pending) {
            std::deque<GpuEvent*>& pending = event.stream->pending;
            pending.erase(std::ranges::find(pending, &event));
        }
        context.spare_events.push_back(&event);
    } else if (is_raised(event)) {
        context.spare_flags.push_back(&event);
    } else {
        context.abandoned.push_back(&event);
    }
}

}  // namespace cuda_reg
