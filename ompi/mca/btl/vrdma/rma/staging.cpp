#include "rma/staging.hpp"

#include <algorithm>

namespace vrdma::rma {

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

bool Staging::plan(const Stretch& stretch) noexcept {
    const Memory& memory = stretch.memory;
    blocks_.clear();
    plan_copies(blocks_, memory.base, memory.layout, stretch.address - to_wire(memory.base),
                {const_cast<std::byte*>(stretch.packed.data()), stretch.packed.size()},
                stretch.packs);
    if (memory.device == nullptr) {
        blocks_.copy();
    } else {
        services.registry.catch_up(memory.device);
    }
    return memory.device == nullptr;
}

Result Staging::copy(const Stretch& stretch, cuda_reg::GpuEvent*& event) noexcept {
    if (plan(stretch)) {
        return Result::done;
    }
    const Gpu::Toward toward = stretch.packs ? Gpu::Toward::host : Gpu::Toward::device;
    event = services.registry.gpu()->copy(
        *stretch.memory.device, stretch.between_devices ? Gpu::Toward::other_device : toward,
        blocks_.rows());
    return event != nullptr ? Result::pending : report_driver();
}

Result Staging::copy_now(const Stretch& stretch) noexcept {
    return plan(stretch) ||
                   services.registry.gpu()->copy_now(*stretch.memory.device, blocks_.rows(), false)
               ? Result::done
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

}  // namespace vrdma::rma
