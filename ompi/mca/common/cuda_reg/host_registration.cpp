// Registration of Regions with CUDA.
#include <algorithm>
#include <span>
#include <utility>

#include "cuda_reg/async_call.hpp"
#include "cuda_reg/cuda_reg.hpp"
#include "cuda_reg/gpu.hpp"

namespace cuda_reg {

struct Registration {
    using Causes = std::vector<std::string>;  // one for each Region, and empty if it was registered

    std::vector<Region*> regions;
    AsyncCall<Causes> call;
};

void Registry::enlist(Region& region) {
    const auto holds_it = [&](const Region* other) {
        return other->is_arena_ && std::less_equal{}(other->data(), region.data()) &&
               std::less{}(region.data(), other->data() + other->size());
    };
    if (std::ranges::any_of(regions_, holds_it)) {
        region.cuda_ = Region::Cuda::in_arena;
    }
    regions_.push_back(&region);
    if (options_.register_with_cuda && region.cuda_ == Region::Cuda::waiting) {
        waiting_ = true;
        if (!aside_) {
            catch_up();
        }
    }
}

void Registry::delist(Region& region) noexcept {
    if (region.cuda_ == Region::Cuda::under_way) {
        finish_registration();
    }
    if (region.cuda_ == Region::Cuda::registered) {
        gpu_->unregister_host(region.data());
    }
    std::erase(regions_, &region);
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

bool Registry::is_registering() const noexcept {
    return registration_ != nullptr && !registration_->call.is_overdue();
}

void Registry::register_waiting(GpuContext* context) noexcept {
    if (registration_ != nullptr && registration_->call.is_over()) {
        finish_registration();
    }
    if (registration_ != nullptr ||
        (context == nullptr && (context = gpu_->current()) == nullptr)) {
        return;
    }
    std::vector<Region*> chosen;
    for (Region* region : regions_) {
        if (region->cuda_ == Region::Cuda::waiting && (region->is_arena_ || !only_arenas_)) {
            region->cuda_ = Region::Cuda::under_way;
            chosen.push_back(region);
        }
    }
    waiting_ = !chosen.empty();
    if (chosen.empty()) {
        return;
    }
    AsyncCall<Registration::Causes> call([&gpu = *gpu_, context, chosen] {
        Registration::Causes causes;
        for (const Region* region : chosen) {
            const bool done = gpu.register_host(*context, region->data(), region->size());
            causes.push_back(done ? "" : gpu.last_failure());
        }
        return causes;
    });
    registration_ = std::make_shared<Registration>(Registration{chosen, std::move(call)});
    if (!aside_) {
        finish_registration();
    }
}

void Registry::finish_registration() noexcept {
    const std::shared_ptr<Registration> ended = std::move(registration_);
    const Registration::Causes causes = ended->call.take();
    for (std::size_t i = 0; i < causes.size(); ++i) {
        ended->regions[i]->cuda_ =
            causes[i].empty() ? Region::Cuda::registered : Region::Cuda::refused;
        if (!causes[i].empty() && !std::exchange(warned_, true) && options_.warn) {
            options_.warn(causes[i]);
        }
    }
}

}  // namespace cuda_reg
