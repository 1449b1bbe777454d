// The stand-in's streams, events and copies.
#include <algorithm>
#include <cstring>

#include "doubles/libcuda/machine.hpp"

using namespace standin;

namespace {

// In queries of an event. A kernel outlasts any exchange that fails to wait for it.
constexpr unsigned copy_time = 5;
constexpr unsigned kernel_time = 5000;

bool is_pageable(Machine& m, CUdeviceptr address, std::size_t size) {
    return !m.is_device(address) && m.pinned.touching(address, size) == m.pinned.end();
}

/// A range must lie in one allocation or one registration, or be wholly pageable.
bool is_whole(Machine& m, CUdeviceptr address, std::size_t size) {
    return is_pageable(m, address, size) || m.allocations.holds(address, size) ||
           m.pinned.holds(address, size);
}

CUresult start_copy(Machine& m, CUdeviceptr to, CUdeviceptr from, std::size_t size,
                    CUstream stream) {
    if (!is_whole(m, to, size) || !is_whole(m, from, size)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    ++m.in_flight;
    const auto work = [&m, to, from, size] {
        std::memmove(m.backing(to), m.backing(from), size);
        --m.in_flight;
    };
    m.enqueue(stream, {work, copy_time, {}});
    return CUDA_SUCCESS;
}

CUresult copy_and_wait(const char* function, CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    return enter(function, Needs::context, [&](Machine& m) {
        CUstream stream = Machine::resolve(nullptr);
        const CUresult result = start_copy(m, to, from, size, stream);
        ++m.counts.waits;
        m.run_until(stream->end());
        return result;
    });
}

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return enter("cuStreamCreate", Needs::context, [&](Machine& m) {
        *stream =
            m.streams.emplace_back(new CUstream_st{current(), flags == CU_STREAM_DEFAULT, {}});
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamDestroy(CUstream stream) {
    return enter("cuStreamDestroy", Needs::init, [&](Machine&) {
        stream->context = nullptr;  // kept, as events may name it
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return enter("cuStreamSynchronize", Needs::context, [&](Machine& m) {
        ++m.counts.waits;
        m.run_until(Machine::resolve(stream)->end());
        return CUDA_SUCCESS;
    });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
    return enter("cuEventCreate", Needs::context, [&](Machine& m) {
        *event = new CUevent_st{current(), {&current()->default_stream, 0}};
        m.events.insert(*event);
        return CUDA_SUCCESS;
    });
}

CUresult cuEventDestroy(CUevent event) {
    return enter("cuEventDestroy", Needs::nothing, [&](Machine& m) {
        m.events.erase(event);
        delete event;
        return CUDA_SUCCESS;
    });
}

CUresult cuEventRecord(CUevent event, CUstream given) {
    return enter("cuEventRecord", Needs::context, [&](Machine& m) {
        CUstream stream = Machine::resolve(given);
        if (stream->context != event->context) {
            return CUDA_ERROR_INVALID_HANDLE;
        }
        m.enqueue(stream, {[] {}, 0, {}});
        event->place = stream->end();
        return CUDA_SUCCESS;
    });
}

CUresult cuEventQuery(CUevent event) {
    return enter("cuEventQuery", Needs::init, [&](Machine& m) {
        m.tick();
        return event->place.stream->done >= event->place.steps ? CUDA_SUCCESS
                                                               : CUDA_ERROR_NOT_READY;
    });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream given) {
    return enter("cuMemcpyAsync", Needs::context, [&](Machine& m) {
        CUstream stream = Machine::resolve(given);
        const CUresult result = start_copy(m, to, from, size, stream);
        StandinCounts& counts = m.counts;
        ++(m.is_device(to) ? counts.copies_to_device : counts.copies_to_host);
        counts.largest_copy = std::max<std::uint64_t>(counts.largest_copy, size);
        counts.most_in_flight = std::max(counts.most_in_flight, m.in_flight);
        if (is_pageable(m, to, size) || is_pageable(m, from, size)) {
            counts.unpinned_bytes += size;
            m.run_until(stream->end());  // the driver is done with such memory when it returns
        }
        return result;
    });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t size) {
    return copy_and_wait("cuMemcpyHtoD", to, reinterpret_cast<CUdeviceptr>(from), size);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t size) {
    return copy_and_wait("cuMemcpyDtoH", reinterpret_cast<CUdeviceptr>(to), from, size);
}

/// The tests' kernel.
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream stream) {
    return enter("cuMemsetD8Async", Needs::context, [&](Machine& m) {
        if (!m.allocations.holds(to, size)) {
            return CUDA_ERROR_INVALID_VALUE;
        }
        const auto work = [&m, to, value, size] { std::memset(m.backing(to), value, size); };
        m.enqueue(Machine::resolve(stream), {work, kernel_time, {}});
        return CUDA_SUCCESS;
    });
}
