#include "device/staging.hpp"

#include <algorithm>

namespace vrdma::device {

using cuda_reg::Gpu;

cuda_reg::Buffer* Staging::take_slot(cuda_reg::Pool& pool) noexcept {
    cuda_reg::Buffer* slot = pool.take();
    if (slot != nullptr) {
        Counters& counters = services.counters;
        counters.bounce_bytes += pool.buffer_size();
        counters.bounce_peak = std::max(counters.bounce_peak, counters.bounce_bytes);
    }
    return slot;
}

void Staging::give_slot(cuda_reg::Buffer*& slot) noexcept {
    services.counters.bounce_bytes -= slot->pool->buffer_size();
    cuda_reg::Pool::give(slot);
    slot = nullptr;
}

Result Staging::copy(const Memory& memory, Gpu::Toward toward, std::byte* to, const std::byte* from,
                     std::size_t size, cuda_reg::GpuEvent*& event) noexcept {
    if (memory.device == nullptr) {
        std::memcpy(to, from, size);
        return Result::done;
    }
    services.registry.catch_up(memory.device);
    event = services.registry.gpu()->copy(*memory.device, toward, to, from, size);
    return event != nullptr ? Result::pending : report_driver();
}

Result Staging::copy_now(const Memory& memory, std::byte* to, const std::byte* from,
                         std::size_t size) noexcept {
    if (memory.device == nullptr) {
        copy_bytes(to, {from, size});
        return Result::done;
    }
    services.registry.catch_up(memory.device);
    const cuda_reg::Rows rows{to, from, size};
    return services.registry.gpu()->copy_now(*memory.device, {&rows, 1}) ? Result::done
                                                                         : report_driver();
}

Result Staging::poll(cuda_reg::GpuEvent*& event) noexcept {
    Gpu& gpu = *services.registry.gpu();
    const Gpu::State state = gpu.poll(*event);
    if (state == Gpu::State::pending) {
        return Result::pending;
    }
    gpu.release(*event);
    event = nullptr;
    return state == Gpu::State::done ? Result::done : report_driver();
}

Result Staging::report_driver() noexcept {
    services.listener.fail({"driver-failed", {services.registry.gpu()->last_failure()}});
    return Result::failed;
}

}  // namespace vrdma::device
