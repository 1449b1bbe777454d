#include "mca/device_copies.hpp"

#include "device/blocks.hpp"
#include "mca/messages.hpp"
#include "mca/module.hpp"
#include "mca/other_btls.hpp"

namespace vrdma::mca::device_copies {

bool taken_over = false;

namespace {

// Apart from the transport's, whose lock may or may not be held here. Never destroyed, as Open MPI
// goes on calling us after our finalize.
cuda_reg::Gpu* gpu = nullptr;
Lock lock(opal_uses_threads);

struct Pending {
    device::Blocks blocks;
    Bytes unpacking;
    Bytes packing;
};
thread_local Pending pending;

bool is_on_device(const void* address) noexcept {
    const std::scoped_lock guard(lock);
    return gpu->owner(address) != nullptr;
}

/// Returns what went wrong, if anything.
std::string carry_out(std::span<const cuda_reg::Rows> copies) {
    const std::scoped_lock guard(lock);
    cuda_reg::GpuContext* context = gpu->owner(copies[0].from);
    context = context != nullptr ? context : gpu->owner(copies[0].to);
    // Open MPI hands over some host memory too, not all of which the CPU can reach.
    context = context != nullptr ? context : gpu->current();
    if (context != nullptr) {
        return gpu->copy_now(*context, copies) ? "" : gpu->last_failure();
    }
    for (const cuda_reg::Rows& rows : copies) {
        for (std::size_t row = 0; row < rows.height; ++row) {
            std::memcpy(rows.to + row * rows.to_pitch, rows.from + row * rows.from_pitch,
                        rows.width);
        }
    }
    return "";
}

void finish() noexcept {
    if (pending.blocks.rows().empty()) {
        return;
    }
    const std::string trouble = carry_out(pending.blocks.rows());
    pending.blocks.clear();
    if (!trouble.empty()) {
        const Notice notice{"driver-failed", {trouble}};
        if (runtime == nullptr) {
            stop_job(text_of(notice));
        }
        runtime->fail(notice, nullptr);
    }
}

void gather(void* to, const void* from, std::size_t size) noexcept {
    pending.blocks.add(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
}

/// How many bytes of `whole` follow the block, if that lies in it.
std::optional<std::size_t> bytes_after(const void* block, std::size_t size, Bytes whole) {
    const std::size_t offset = to_wire(block) - to_wire(whole.data());
    if (offset >= whole.size() || size > whole.size() - offset) {
        return std::nullopt;
    }
    return whole.size() - offset - size;
}

void copy(void* to, const void* from, std::size_t size) noexcept {
    auto left = bytes_after(to, size, pending.packing);
    if (left.value_or(0) == 0) {
        pending.packing = {};
    }
    left = left ? left : bytes_after(from, size, pending.unpacking);
    if (!left) {
        finish();
    }
    gather(to, from, size);
    if (left.value_or(0) == 0) {
        finish();
    }
}

}  // namespace

void take_over(bool has_driver, bool allowed) {
    if (gpu == nullptr && has_driver) {
        gpu = cuda_reg::Gpu::load().release();
    }
    taken_over = allowed && gpu != nullptr && !is_open("smcuda") && !is_open("openib") &&
                 ompi::route_device_copies<is_on_device, copy>();
}

std::size_t pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) noexcept {
    if (gpu == nullptr) {  // another maker's device
        return ompi::pack(convertor, to, size);
    }
    size = ompi::pack_through<gather>(convertor, to, size);
    finish();
    return size;
}

void expect_packing(Bytes room) noexcept {
    pending.packing = room;
}

Unpacking::Unpacking(Bytes message) noexcept : outer_(std::exchange(pending.unpacking, message)) {}

Unpacking::~Unpacking() {
    finish();  // a receive that is too short never comes to the last block
    pending.unpacking = outer_;
}

}  // namespace vrdma::mca::device_copies
