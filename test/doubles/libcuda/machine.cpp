#include "doubles/libcuda/machine.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace standin {
namespace {

void* reserve(int protection) {
    void* base =
        mmap(nullptr, arena_size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) {
        std::abort();
    }
    return base;
}

bool reached(const Place& place) {
    return place.stream->done >= place.steps;
}

}  // namespace

Ranges::iterator Ranges::touching(CUdeviceptr address, std::size_t size) {
    auto found = lower_bound(address + size);
    if (found == begin()) {
        return end();
    }
    --found;
    return found->first + found->second.size > address ? found : end();
}

bool Ranges::holds(CUdeviceptr address, std::size_t size) {
    const auto found = touching(address);
    return found != end() && address + size <= found->first + found->second.size;
}

Machine::Machine()
    : arena(reinterpret_cast<CUdeviceptr>(reserve(PROT_NONE))),
      shadow(static_cast<std::byte*>(reserve(PROT_READ | PROT_WRITE))) {
    for (CUctx_st& context : contexts) {
        context.device = static_cast<int>(&context - contexts.data());
        context.default_stream.context = &context;
        streams.push_back(&context.default_stream);
    }
    if (const char* function = std::getenv("VRDMA_STANDIN_FAIL")) {
        calls_until_failure[function] = 1;
    }
}

bool Machine::is_device(CUdeviceptr address) const {
    return address - arena < arena_size;
}

void* Machine::backing(CUdeviceptr address) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return is_device(address) ? shadow + (address - arena) : reinterpret_cast<void*>(address);
}

CUstream Machine::resolve(CUstream stream) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): CUDA's macro
    return stream == nullptr || stream == CU_STREAM_LEGACY ? &current()->default_stream : stream;
}

void Machine::enqueue(CUstream stream, CUstream_st::Step step) {
    // The default stream and its context's blocking streams each wait for the other.
    CUstream legacy = &stream->context->default_stream;
    for (CUstream other : streams) {
        if (other != stream && other->context == stream->context && other->blocking &&
            stream->blocking && (other == legacy || stream == legacy)) {
            step.after.push_back(other->end());
        }
    }
    stream->pending.push_back(std::move(step));
}

void Machine::tick() {
    for (CUstream stream : streams) {
        while (!stream->pending.empty() &&
               std::ranges::all_of(stream->pending.front().after, reached)) {
            CUstream_st::Step& step = stream->pending.front();
            if (step.delay > 0) {
                --step.delay;
                break;
            }
            step.work();
            stream->pending.pop_front();
            ++stream->done;
        }
    }
}

void Machine::run_until(Place place) {
    while (!reached(place)) {
        tick();
    }
}

void Machine::run_all() {
    for (CUstream stream : streams) {
        run_until(stream->end());
    }
}

Machine& machine() {
    static auto* const one = new Machine;  // callers may come after the destructors have run
    return *one;
}

std::vector<CUcontext>& context_stack() {
    thread_local std::vector<CUcontext> stack;
    return stack;
}

CUcontext current() {
    return context_stack().empty() ? nullptr : context_stack().back();
}

CUresult enter(const char* function, Needs needs, const std::function<CUresult(Machine&)>& body) {
    Machine& m = machine();
    const std::scoped_lock lock(m.mutex);
    const auto failure = m.calls_until_failure.find(std::string_view(function));
    if (failure != m.calls_until_failure.end()) {
        if (failure->second == 1) {
            return CUDA_ERROR_UNKNOWN;
        }
        --failure->second;
    }
    if (needs != Needs::nothing && !m.initialised) {
        return CUDA_ERROR_NOT_INITIALIZED;
    }
    if (needs == Needs::context && (current() == nullptr || !current()->active)) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    return body(m);
}

}  // namespace standin

StandinCounts standin_counts() {
    standin::Machine& m = standin::machine();
    const std::scoped_lock lock(m.mutex);
    StandinCounts counts = m.counts;
    for (const auto& [address, range] : m.pinned) {
        counts.registered_bytes += range.size;
    }
    counts.contexts = std::ranges::count(m.contexts, true, &CUctx_st::active);
    return counts;
}

void standin_reset() {
    const std::scoped_lock lock(standin::machine().mutex);
    standin::machine().counts = {};
}

void standin_fail(const char* function, unsigned nth) {
    standin::Machine& m = standin::machine();
    const std::scoped_lock lock(m.mutex);
    m.calls_until_failure[function] = nth;
    std::erase_if(m.calls_until_failure, [](const auto& entry) { return entry.second == 0; });
}
