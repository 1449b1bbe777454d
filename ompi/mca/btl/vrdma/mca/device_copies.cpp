#include "mca/device_copies.hpp"

#include "core/blocks.hpp"
#include "mca/messages.hpp"
#include "mca/module.hpp"
#include "mca/other_btls.hpp"

namespace vrdma::mca::device_copies {
namespace {

// Apart from the transport's, whose lock may or may not be held here. Never destroyed, as Open MPI
// calls us before our start and after our finalize.
cuda_reg::Gpu* gpu = nullptr;
Lock lock(opal_uses_threads);
bool waits_for_kernels = true;
thread_local Blocks gathered;

bool is_on_device(const void* address) noexcept {
    return device_of(address).has_value();
}

/// Returns what went wrong, if anything.
std::string carry_out(const Blocks& blocks) {
    const std::scoped_lock guard(lock);
    cuda_reg::GpuContext* context = gpu->owner(blocks.rows()[0].from);
    context = context != nullptr ? context : gpu->owner(blocks.rows()[0].to);
    // Open MPI hands over some host memory too, not all of which the CPU can reach.
    context = context != nullptr ? context : gpu->current();
    if (context == nullptr) {
        blocks.copy();
        return "";
    }
    return gpu->copy_now(*context, blocks.rows(), waits_for_kernels) ? "" : gpu->last_failure();
}

void gather(void* to, const void* from, std::size_t size) noexcept {
    gathered.add(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
}

void finish() noexcept {
    const std::string trouble = gathered.rows().empty() ? "" : carry_out(gathered);
    gathered.clear();
    if (!trouble.empty()) {
        const Notice notice{"driver-failed", {trouble}};
        if (runtime == nullptr) {
            stop_job(text_of(notice));
        }
        runtime->fail(notice, nullptr);
    }
}

}  // namespace

bool load() {
    gpu = gpu != nullptr ? gpu : cuda_reg::Gpu::load().release();
    return gpu != nullptr;
}

void start(bool allowed, bool after_kernels) {
    waits_for_kernels = after_kernels;
    if (!load()) {
        return;
    }
    if (const std::string& missing = gpu->missing_calls(); !missing.empty()) {
        const Notice notice{"driver-incomplete", {missing}};
        // Without this one, device memory would be taken for the host's.
        if (missing.find("cuPointerGetAttributes") != std::string::npos && is_wanted()) {
            stop_job(text_of(notice));
        }
        warn(notice);
    }
    if (allowed && !is_open("smcuda") && !is_open("openib")) {
        ompi::offer_device_functions<is_on_device, copy, move>();
    }
}

std::optional<int> device_of(const void* address) noexcept {
    const std::scoped_lock guard(lock);
    const cuda_reg::GpuContext* context = gpu->owner(address);
    return context != nullptr ? std::optional(gpu->ordinal(*context)) : std::nullopt;
}

void copy(void* to, const void* from, std::size_t size) noexcept {
    gather(to, from, size);
    finish();
}

void move(void* to, const void* from, std::size_t size) noexcept {
    std::vector<std::byte> between(size);
    copy(between.data(), from, size);
    copy(to, between.data(), size);
}

std::size_t pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) noexcept {
    if (gpu == nullptr) {  // another maker's device
        return ompi::pack(convertor, to, size);
    }
    size = ompi::pack_through<gather>(convertor, to, size);
    finish();
    return size;
}

}  // namespace vrdma::mca::device_copies
