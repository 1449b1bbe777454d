#include "core/memory.hpp"

#include <algorithm>

namespace vrdma {

using cuda_reg::Gpu;

Handle host_handle(const cuda_reg::Pin* pin, Access access) noexcept {
    Handle handle{};
    handle.access = access;
    if (pin != nullptr && *pin && access != Access::local_read && access != Access::local_write) {
        handle.keys = pin->remote_keys();
        handle.has_keys = 1;
        handle.barred_rails = all_rails & ~pin->domains();
    }
    return handle;
}

MemoryTable::MemoryTable(const Services& services, PinCache& cache)
    : services_(services), cache_(cache) {}

Memory& MemoryTable::add(void* base, std::size_t size, Access access, RailSet rails,
                         const BufferFacts* facts) noexcept {
    if (free_.empty()) {
        free_.push_back(&entries_.emplace_back());
        entries_.back().handle.id = (std::uint64_t{1} << 32U) + entries_.size() - 1;
    }
    Memory& memory = *free_.back();
    free_.pop_back();

    memory.base = static_cast<std::byte*>(base);
    memory.size = size;
    memory.users = 1;
    sends_ += access == Access::remote_read ? 1 : 0;
    if (facts != nullptr) {
        memory.layout = facts->layout;
        memory.device = facts->device;
        memory.kernel_event = facts->kernel_event;
    } else if (size > 0 && (memory.device = services_.registry.locate(base)) != nullptr) {
        kernel_event(memory, access == Access::all);
    }
    if (memory.device != nullptr) {
        // If the kernels have finished, the handle says so and the peer sends no Inquiry.
        poll_kernel_event(memory);
    } else if (rails != 0 && size > 0 && memory.layout == nullptr) {
        memory.pinned = cache_.acquire(base, size, access, rails);
        if (memory.pinned.pin != nullptr) {
            ++services_.counters.host_cache.lookups;
        } else {
            services_.listener.fall_back(
                "RDMA: a host buffer could not be pinned (see ulimit -l and "
                "btl_vrdma_max_registered)");
        }
    }
    const std::uint64_t id = memory.handle.id;
    memory.handle = host_handle(memory.pinned.pin, access);
    memory.handle.id = id;
    memory.handle.on_device = memory.device != nullptr ? 1 : 0;
    memory.handle.kernels_done = memory.kernel_event == nullptr && !memory.broken ? 1 : 0;
    if (permits(access, Direction::write)) {
        writable_.insert(&memory);
    }
    return memory;
}

void MemoryTable::kernel_event(Memory& memory, bool is_window) noexcept {
    if (!services_.settings.cuda_default_stream) {
        return;
    }
    memory.kernel_event = services_.registry.gpu()->record_event(*memory.device);
    if (memory.kernel_event == nullptr) {
        break_down(memory);
    }
    // A window's handle is given out once, and would say for ever that its owner must be asked.
    while (is_window && poll_kernel_event(memory) == Result::pending) {
    }
}

void MemoryTable::release(Memory& memory) noexcept {
    if (--memory.users > 0) {
        return;
    }
    sends_ -= memory.handle.access == Access::remote_read ? 1 : 0;
    if (permits(memory.handle.access, Direction::write)) {
        writable_.erase(&memory);
    }
    if (memory.pinned.pin != nullptr) {
        cache_.release(memory.pinned);
    }
    if (memory.kernel_event != nullptr) {
        services_.registry.gpu()->release(*memory.kernel_event);
    }
    const std::uint64_t next_id = memory.handle.id + (std::uint64_t{1} << 32U);
    memory = {};
    memory.handle.id = next_id;
    free_.push_back(&memory);
}

Memory* MemoryTable::find(std::uint64_t id, std::uint64_t address, std::size_t size,
                          Direction direction) noexcept {
    const std::size_t index = id & UINT32_MAX;
    if (index >= entries_.size()) {
        return nullptr;
    }
    Memory& memory = entries_[index];
    const std::uint64_t offset = address - to_wire(memory.base);  // huge if below the base
    const bool valid = memory.handle.id == id && permits(memory.handle.access, direction) &&
                       offset <= memory.size && size <= memory.size - offset;
    return valid ? &memory : nullptr;
}

bool MemoryTable::is_writable(std::uint64_t address, std::size_t size) noexcept {
    const auto holds = [&](std::uint64_t id) {
        const Memory* memory = find(id, address, size, Direction::write);
        last_written_ = id;
        return memory != nullptr && memory->device == nullptr;
    };
    return holds(last_written_) || std::ranges::any_of(writable_, [&](const Memory* memory) {
               return holds(memory->handle.id);
           });
}

Result MemoryTable::poll_kernel_event(Memory& memory) noexcept {
    if (memory.kernel_event != nullptr) {
        Gpu& gpu = *services_.registry.gpu();
        const Gpu::State state = gpu.poll(*memory.kernel_event);
        if (state == Gpu::State::pending) {
            return Result::pending;
        }
        gpu.release(*memory.kernel_event);
        memory.kernel_event = nullptr;
        if (state == Gpu::State::failed) {
            break_down(memory);
        }
    }
    return memory.broken ? Result::failed : Result::done;
}

void MemoryTable::break_down(Memory& memory) noexcept {
    memory.broken = true;
    services_.listener.fail({"driver-failed", {services_.registry.gpu()->last_failure()}});
}

}  // namespace vrdma
