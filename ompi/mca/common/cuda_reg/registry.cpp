// Registration of ranges with verbs and with CUDA.
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "cuda_reg/cuda_reg.hpp"
#include "cuda_reg/gpu.hpp"

namespace cuda_reg {
namespace {

unsigned verbs_flags(Access access) {
    switch (access) {
        case Access::none:
        case Access::local_read:
            return 0;
        case Access::local_write:
            return IBV_ACCESS_LOCAL_WRITE;
        case Access::remote_read:
            return IBV_ACCESS_REMOTE_READ;
        case Access::remote_write:  // verbs grants no remote write without local write
            return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        case Access::all:
            return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    }
    return 0;
}

bool could_ever_lock(std::size_t size) {
    rlimit limit{};
    return getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || size <= limit.rlim_cur;
}

std::byte* map_pages(std::size_t size) {
    void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) {
        throw std::system_error(errno, std::generic_category(), "mmap");
    }
    // On older kernels a fork would let copy-on-write move pages from under the devices.
    madvise(base, size, MADV_DONTFORK);
    return static_cast<std::byte*>(base);
}

}  // namespace

std::size_t whole_pages(std::size_t size) noexcept {
    static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    return (size + page - 1) / page * page;
}

void Pin::Deregister::operator()(ibv_mr* registration) const noexcept {
    ibv_dereg_mr(registration);
}

void Pin::add(std::size_t domain, ibv_mr* registration) noexcept {
    registrations_[domain].reset(registration);
    local_keys_[domain] = registration->lkey;
    remote_keys_[domain] = registration->rkey;
}

Registry::Registry(Options options)
    : options_(std::move(options)), gpu_(options_.load_cuda ? Gpu::load() : nullptr) {
    options_.register_with_cuda = options_.register_with_cuda && gpu_ != nullptr;
}

Registry::~Registry() = default;

void Registry::set_domains(const std::vector<ibv_pd*>& domains) {
    if (domains.size() > max_domains) {
        throw std::length_error("cuda_reg: more protection domains than max_domains");
    }
    domains_.clear();
    for (ibv_pd* pd : domains) {
        ibv_device_attr limits{};
        ibv_query_device(pd->context, &limits);
        domains_.push_back({pd, limits.atomic_cap != IBV_ATOMIC_NONE});
    }
}

unsigned Registry::flags_for(const Domain& domain, Access access) noexcept {
    return verbs_flags(access) |
           (access == Access::all && domain.has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

bool Registry::make_room(std::size_t bytes) noexcept {
    while (bytes <= limit_ && pinned_ > limit_ - bytes && evict_ && evict_()) {
    }
    return bytes <= limit_ && pinned_ <= limit_ - bytes;
}

Pin Registry::pin(void* base, std::size_t size, Access access) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(base);
    const std::size_t bytes = whole_pages(address % whole_pages(1) + size) * domains_.size();
    if (access == Access::none || domains_.empty() || !make_room(bytes)) {
        errno = ENOMEM;
        return {};
    }
    Pin pin;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        const Domain& domain = domains_[i];
        const unsigned flags = flags_for(domain, access);
        while (domain.pd != nullptr && !pin.registrations_[i]) {
            ibv_mr* registration = ibv_reg_mr_iova2(domain.pd, base, size, address, flags);
            const int cause = errno;
            if (registration != nullptr) {
                pin.add(i, registration);
            } else if (cause != ENOMEM || !could_ever_lock(bytes) || !evict_ || !evict_()) {
                pin = {};
                errno = cause;
                return pin;
            }
        }
    }
    pinned_ += bytes;
    pin.counted_ = {&pinned_, Pin::Uncount{bytes}};
    return pin;
}

Pin Registry::pin_device(void* base, std::size_t size, Access access, int dma_buf) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(base);
    Pin pin;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        ibv_pd* pd = domains_[i].pd;
        if (pd == nullptr) {
            continue;
        }
        const unsigned flags = flags_for(domains_[i], access);
        ibv_mr* registration =
            dma_buf >= 0 ? ibv_reg_dmabuf_mr(pd, 0, size, address, dma_buf, static_cast<int>(flags))
                         : nullptr;
        if (registration == nullptr) {
            registration = ibv_reg_mr_iova2(pd, base, size, address, flags);
        }
        if (registration == nullptr) {
            const int cause = errno;
            pin = {};
            errno = cause;
            return pin;
        }
        pin.add(i, registration);
    }
    pin.counted_ = {&pinned_, Pin::Uncount{0}};
    return pin;
}

std::string Registry::gpu_address() const {
    GpuContext* context = gpu_ != nullptr ? gpu_->current() : nullptr;
    return context != nullptr ? gpu_->pci_address(*context) : "";
}

GpuContext* Registry::locate(const void* address) noexcept {
    GpuContext* context = gpu_ != nullptr ? gpu_->owner(address) : nullptr;
    if (context != nullptr && contexts_seen_ != gpu_->contexts_seen()) {
        // A new context may stand where a reset one stood, whose registrations went with it.
        contexts_seen_ = gpu_->contexts_seen();
        for (Region* region : regions_) {
            if (region->cuda_ == Region::Cuda::registered && !gpu_->is_registered(region->data())) {
                region->cuda_ = Region::Cuda::waiting;
                waiting_ = true;
            }
        }
    }
    return context;
}

void Registry::register_waiting(GpuContext* context) noexcept {
    context = context != nullptr ? context : gpu_->current();
    if (context == nullptr) {
        return;
    }
    waiting_ = false;
    for (Region* region : regions_) {
        if (region->cuda_ != Region::Cuda::waiting) {
            continue;
        }
        const bool done = gpu_->register_host(*context, region->data(), region->size());
        region->cuda_ = done ? Region::Cuda::registered : Region::Cuda::refused;
        if (!done && !std::exchange(warned_, true) && options_.warn) {
            options_.warn(gpu_->last_failure());
        }
    }
}

void Region::Unmap::operator()(std::byte* base) const noexcept {
    if (size != 0) {
        munmap(base, size);
    }
}

Region::Region(Registry& registry, std::size_t size, Access access, std::byte* base)
    : registry_(registry),
      size_(whole_pages(size)),
      memory_(base != nullptr ? base : map_pages(size_), Unmap{base != nullptr ? 0 : size_}),
      pin_(registry.pin(data(), size_, access)) {
    if (!pin_ && access != Access::none && !registry.domains_.empty()) {
        throw std::system_error(errno, std::generic_category(), "ibv_reg_mr");
    }
    if (registry.options_.register_with_cuda) {
        registry.regions_.push_back(this);
        registry.waiting_ = true;
        registry.catch_up();
    }
}

Region::~Region() {
    if (cuda_ == Cuda::registered) {
        registry_.gpu_->unregister_host(data());
    }
    std::erase(registry_.regions_, this);
}

}  // namespace cuda_reg
