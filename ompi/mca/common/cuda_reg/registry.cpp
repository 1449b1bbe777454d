// Registration of ranges with verbs.
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "cuda_reg/cuda_reg.hpp"
#include "cuda_reg/gpu.hpp"
#include "cuda_reg/round_up.hpp"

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

bool has(Domains domains, std::size_t index) {
    return (domains >> index & 1U) != 0;
}

bool has_atomics(ibv_pd* pd) {
    ibv_device_attr limits{};
    ibv_query_device(pd->context, &limits);
    return limits.atomic_cap != IBV_ATOMIC_NONE;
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
    return round_up(size, page);
}

void Pin::Deregister::operator()(ibv_mr* registration) const noexcept {
    ibv_dereg_mr(registration);
}

void Pin::add(std::size_t domain, ibv_mr* registration) noexcept {
    registrations_[domain].reset(registration);
    local_keys_[domain] = registration->lkey;
    remote_keys_[domain] = registration->rkey;
}

Domains Pin::domains() const noexcept {
    unsigned keyed = 0;
    for (std::size_t i = 0; i < max_domains; ++i) {
        keyed |= registrations_[i] ? 1U << i : 0;
    }
    return keyed;
}

Registry::Registry(Options options) : options_(std::move(options)) {
    if (options_.load_cuda) {
        gpu_ = options_.gpu != nullptr ? options_.gpu : Gpu::load();
    }
    options_.register_with_cuda = options_.register_with_cuda && gpu_ != nullptr;
}

Registry::~Registry() = default;

void Registry::set_domains(const std::vector<ibv_pd*>& domains) {
    if (domains.size() > max_domains) {
        throw std::length_error("cuda_reg: more protection domains than max_domains");
    }
    domains_.clear();
    for (ibv_pd* pd : domains) {
        domains_.push_back({pd, has_atomics(pd)});
    }
}

bool Registry::add_domain(std::size_t index, ibv_pd* pd) noexcept {
    domains_.resize(std::max(domains_.size(), index + 1));
    domains_[index] = {pd, has_atomics(pd)};
    const bool extended = std::ranges::all_of(regions_, [&](Region* region) {
        return !region->pin_ || region->later_access_ == Access::none ||
               extend(region->pin_, index, region->data(), region->size(), region->later_access_);
    });
    if (!extended) {
        drop_domain(index);
    }
    return extended;
}

Domains Registry::live_domains(const Pin& pin) const noexcept {
    unsigned live = 0;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        live |= pin.registrations_[i] && pin.registrations_[i]->pd == domains_[i].pd ? 1U << i : 0;
    }
    return live;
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

void Registry::evict_all() noexcept {
    while (evict_ && evict_()) {
    }
}

bool Registry::extend(Pin& pin, std::size_t index, void* base, std::size_t size,
                      Access access) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(base);
    const std::size_t bytes = whole_pages(address % whole_pages(1) + size);
    // Two writes of a peer's to one place could land in either order.
    const bool relaxed = relaxed_ && access != Access::remote_write && access != Access::all;
    const unsigned flags =
        flags_for(domains_[index], access) | (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
    const std::size_t more = pin.registrations_[index] ? 0 : bytes;
    if (!make_room(more)) {
        errno = ENOMEM;
        return false;
    }
    ibv_mr* registration = nullptr;
    while ((registration = ibv_reg_mr_iova2(domains_[index].pd, base, size, address, flags)) ==
           nullptr) {
        const int cause = errno;
        if (cause != ENOMEM || !could_ever_lock(bytes) || !evict_ || !evict_()) {
            errno = cause;
            return false;
        }
    }
    pin.add(index, registration);
    pin.counted_.get_deleter().bytes += more;
    pinned_ += more;
    return true;
}

Pin Registry::pin_on(Domains wanted, bool needs_all, void* base, std::size_t size,
                     Access access) noexcept {
    std::bitset<max_domains> chosen;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        chosen[i] = domains_[i].pd != nullptr && has(wanted, i);
    }
    // What can never fit evicts nothing.
    if (access == Access::none || chosen.none() || whole_pages(size) * chosen.count() > limit_) {
        errno = ENOMEM;
        return {};
    }
    Pin pin;
    pin.counted_ = {&pinned_, Pin::Uncount{0}};
    int cause = 0;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        if (chosen[i] && !extend(pin, i, base, size, access)) {
            cause = errno;
            if (needs_all || cause == ENOMEM) {
                pin = {};
                break;
            }
        }
    }
    if (pin.domains() == 0) {
        pin = {};
        errno = cause;
    }
    return pin;
}

Pin Registry::pin(void* base, std::size_t size, Access access) noexcept {
    return pin_on(all_domains, true, base, size, access);
}

Pin Registry::pin(void* base, std::size_t size, Access access, Domains wanted) noexcept {
    return pin_on(wanted, false, base, size, access);
}

Pin Registry::pin_device(void* base, std::size_t size, Access access, int dma_buf) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(base);
    Pin pin;
    for (std::size_t i = 0; i < domains_.size(); ++i) {
        ibv_pd* pd = domains_[i].pd;
        if (pd == nullptr) {
            continue;
        }
        // A write to a GPU that overtook others might not be covered by the flush that follows it.
        const bool relaxed = relaxed_ && access == Access::remote_read;
        const unsigned flags =
            flags_for(domains_[i], access) | (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
        ibv_mr* registration =
            dma_buf >= 0 ? ibv_reg_dmabuf_mr(pd, 0, size, address, dma_buf, static_cast<int>(flags))
                         : nullptr;
        if (registration == nullptr) {
            registration = ibv_reg_mr_iova2(pd, base, size, address, flags);
        }
        if (registration != nullptr) {
            pin.add(i, registration);
        } else if (errno == ENOMEM) {
            pin = {};
            errno = ENOMEM;
            return pin;
        }
    }
    if (pin.domains() != 0) {
        pin.counted_ = {&pinned_, Pin::Uncount{0}};
    }
    return pin;
}

std::string Registry::gpu_address() const {
    GpuContext* context = gpu_ != nullptr ? gpu_->current() : nullptr;
    return context != nullptr ? gpu_->pci_address(*context) : "";
}

void Region::Unmap::operator()(std::byte* base) const noexcept {
    if (size != 0) {
        munmap(base, size);
    }
}

Region::Region(Registry& registry, std::size_t size, Access access, std::byte* base)
    : Region(registry, size, access, base, all_domains) {}

Region::Region(Registry& registry, std::size_t size, Access access, std::byte* base,
               Domains domains)
    : registry_(registry),
      size_(whole_pages(size)),
      memory_(base != nullptr ? base : map_pages(size_), Unmap{base != nullptr ? 0 : size_}),
      pin_(registry.pin_on(domains, true, data(), size_, access)),
      later_access_(domains == all_domains ? access : Access::none) {
    if (!pin_ && access != Access::none && !registry.domains_.empty()) {
        throw std::system_error(errno, std::generic_category(), "ibv_reg_mr");
    }
    registry.enlist(*this);
}

Region::Region(Registry& registry, std::byte* arena, std::size_t size)
    : registry_(registry),
      size_(whole_pages(size)),
      memory_(arena, Unmap{0}),
      later_access_(Access::none),
      is_arena_(true) {
    registry.enlist(*this);
}

Region::~Region() {
    registry_.delist(*this);
}

}  // namespace cuda_reg
