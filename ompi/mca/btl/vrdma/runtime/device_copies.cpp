#include "runtime/device_copies.hpp"

#include "core/host_memory.hpp"
#include "runtime/messages.hpp"
#include "runtime/other_btls.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::mca::device_copies {
namespace {

// Never destroyed, as Open MPI calls us before our start and after our finalize.
cuda_reg::Gpu* gpu = nullptr;
bool waits_for_kernels = true;
thread_local Blocks gathered;

bool is_on_device(const void* address, bool is_base) noexcept {
    return address == nullptr && is_base ? bottom_may_be_on_device()
                                         : device_of(address).has_value();
}

/// Returns what went wrong, if anything.
std::string carry_out(const Blocks& blocks) {
    const cuda_reg::Rows& first = blocks.rows()[0];
    cuda_reg::GpuContext* source = gpu->owner(first.from);
    cuda_reg::GpuContext* context = source != nullptr ? source : gpu->owner(first.to);
    const bool follows_kernels = waits_for_kernels && context != nullptr;
    if (context != nullptr && runtime != nullptr) {
        runtime->transport.expect_device_data(source != nullptr ? first.from : first.to);
    }
    // Open MPI hands over host memory too, and the CPU cannot reach all that CUDA has allocated.
    if (context == nullptr &&
        (gpu->is_registered(first.to) || gpu->is_registered(const_cast<std::byte*>(first.from)))) {
        context = gpu->current();
    }
    if (context == nullptr) {
        blocks.copy();
        return "";
    }
    return gpu->copy_now(*context, blocks.rows(), follows_kernels) ? "" : gpu->last_failure();
}

void gather(void* to, const void* from, std::size_t size) noexcept {
    gathered.add(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
}

void finish() noexcept {
    copy_blocks(gathered);
    gathered.clear();
}

}  // namespace

void copy_blocks(const Blocks& blocks) noexcept {
    const std::string trouble = blocks.rows().empty() ? "" : carry_out(blocks);
    if (!trouble.empty()) {
        const Notice notice{"driver-failed", {trouble}};
        if (runtime == nullptr) {
            stop_job(text_of(notice));
        }
        runtime->fail(notice, nullptr);
    }
}

std::shared_ptr<cuda_reg::Gpu> driver() {
    return {std::shared_ptr<void>(), gpu};
}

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
    // On 4.1 these two BTLs bring functions of their own.
    if (allowed && (OPAL_MAJOR_VERSION >= 5 || (!is_open("smcuda") && !is_open("openib")))) {
        ompi::offer_device_functions<is_on_device, copy, move>();
    }
}

std::optional<int> device_of(const void* address) noexcept {
    if (host_memory.contains(address)) {
        return std::nullopt;
    }
    if (const cuda_reg::GpuContext* context = gpu->owner(address)) {
        return gpu->ordinal(*context);
    }
    host_memory.remember(address);
    return std::nullopt;
}

bool bottom_may_be_on_device() noexcept {
    return gpu->contexts_seen() > 0 || gpu->current() != nullptr;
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
    // With another maker's device, or with blocks that may be the host's, each is a copy of its
    // own.
    if (gpu == nullptr || convertor.pBaseBuf == nullptr) {
        return ompi::pack(convertor, to, size);
    }
    size = ompi::pack_through<gather>(convertor, to, size);
    finish();
    return size;
}

}  // namespace vrdma::mca::device_copies
