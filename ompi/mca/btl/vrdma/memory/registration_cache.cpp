#include "memory/registration_cache.hpp"

#include <pthread.h>

#include <algorithm>

#include "memory/hmm.hpp"

namespace vrdma {
namespace {

// Up to this size, one more copy costs less than a registration that may never be used again.
constexpr std::size_t longest_medium = std::size_t{128} << 10U;
// Overlapping registrations are merged if the result is at most this size, or four times the size
// of the new one.
constexpr std::size_t usual_merger = std::size_t{2} << 20U;
// Each registration takes one of the device's keys, which all ranks of the node share.
constexpr std::size_t most_idle_registrations = 4096;

std::atomic<RegistrationCache*> emptied_before_forks = nullptr;

}  // namespace

RegistrationCache::RegistrationCache(cuda_reg::Registry& registry, Counters& counters,
                                     std::size_t most_idle)
    : registry_(registry), counters_(counters), most_idle_(most_idle) {
    registry_.set_evictor([this] { return evict(); });
}

RegistrationCache::~RegistrationCache() {
    emptied_before_forks = nullptr;
    registry_.set_evictor(nullptr);
}

void RegistrationCache::empty_before_forks(Lock& lock) noexcept {
    const auto prepare = [] {
        RegistrationCache* cache = emptied_before_forks;
        // A handler of a fatal signal may fork while its own thread has the lock.
        for (int tries = 0; cache != nullptr && tries < 1000; ++tries) {
            if (const std::unique_lock guard{*cache->fork_lock_, std::try_to_lock}) {
                cache->registry_.evict_all();
                return;
            }
            std::this_thread::sleep_for(std::chrono::microseconds(100));
        }
    };
    [[maybe_unused]] static const int once = pthread_atfork(prepare, nullptr, nullptr);
    fork_lock_ = &lock;
    emptied_before_forks = this;
}

void RegistrationCache::start_keeping(bool user_vouches) noexcept {
    is_hooked_ = true;
    user_vouches_ = user_vouches;
}

std::string RegistrationCache::start_watching() noexcept {
    if (may_use_hmm(registry_.gpu())) {
        if (watcher_) {
            watcher_.reset();
            invalidate({0, UINT64_MAX});
        }
        return "a userfaultfd would keep the GPU from pageable memory (HMM)";
    }
    try {
        if (!watcher_ && refusal_.empty()) {
            watcher_.emplace([this](AddressRange pages) { invalidate(pages); });
        }
    } catch (const std::system_error& error) {
        refusal_ = error.what();
    }
    return refusal_;
}

void RegistrationCache::stop_watching(AddressRange range) noexcept {
    if (watcher_ && getpid() == process_) {
        for (const AddressRange mapping : watcher_->release(range)) {
            invalidate(mapping);
        }
    }
}

RegistrationCache::Mapping RegistrationCache::look_up(AddressRange bytes) noexcept {
    if (const auto watched = watcher_ ? watcher_->watch(bytes) : std::nullopt) {
        return {*watched, true};
    }
    if (!watcher_ && is_private_memory(bytes)) {
        return {anonymous_extent(bytes).value_or(bytes), true};
    }
    const AddressRange around = mapping_around(bytes.start);
    return {around.contains(bytes) ? around : bytes, false};
}

bool RegistrationCache::will_hear_of(AddressRange bytes) noexcept {
    if (!is_hooked_) {
        return false;
    }
    if (auto later = mappings_.upper_bound(bytes.start);
        later != mappings_.begin() && (--later)->second.range.contains(bytes)) {
        return later->second.will_be_heard_of;
    }
    if (const std::string obstacle = start_watching(); !obstacle.empty() && !user_vouches_) {
        counters_.count_fallback("registration cache: " + obstacle);
        return false;
    }
    const Mapping found = look_up(bytes);
    forget_mappings(mappings_.size() < most_idle_registrations ? found.range
                                                               : AddressRange{0, UINT64_MAX});
    mappings_.emplace(found.range.start, found);
    return found.will_be_heard_of;
}

void RegistrationCache::forget_mappings(AddressRange range) noexcept {
    const auto later = mappings_.lower_bound(range.end);
    while (later != mappings_.begin() && std::prev(later)->second.range.overlaps(range)) {
        mappings_.erase(std::prev(later));
    }
}

bool RegistrationCache::is_worth_pinning(const void* base, std::size_t size) noexcept {
    if (size > longest_medium) {
        return true;
    }
    const AddressRange bytes{to_wire(base), to_wire(base) + size};
    if (find(bytes, Access::remote_read) != nullptr ||
        find(bytes, Access::local_write) != nullptr) {
        return true;
    }
    if (seen_.size() > most_idle_registrations) {
        seen_.clear();
    }
    return !seen_.insert(bytes.start / cuda_reg::whole_pages(1)).second && will_hear_of(bytes);
}

AddressRange RegistrationCache::merged(AddressRange pages, Access access) noexcept {
    const Index& index = index_of(access);
    AddressRange all = pages;
    for (auto later = index.lower_bound(pages.end);
         later != index.begin() && (--later)->second->pages.overlaps(pages);) {
        all = {std::min(all.start, later->second->pages.start),
               std::max(all.end, later->second->pages.end)};
    }
    return all.size() <= std::max(4 * pages.size(), usual_merger) ? all : pages;
}

RegistrationCache::Registration* RegistrationCache::find(AddressRange pages,
                                                         Access access) noexcept {
    const Index& index = index_of(access);
    const auto later = index.upper_bound(pages.start);
    Registration* last = later != index.begin() ? std::prev(later)->second : nullptr;
    return last != nullptr && last->pages.contains(pages) ? last : nullptr;
}

PinCache::Entry RegistrationCache::acquire(void* base, std::size_t size, Access access,
                                           RailSet rails) noexcept {
    const bool is_current = !watcher_ || watcher_->settle();
    sweep();
    const AddressRange bytes{to_wire(base), to_wire(base) + size};
    const AddressRange own{bytes.start - bytes.start % cuda_reg::whole_pages(1),
                           cuda_reg::whole_pages(bytes.end)};
    if (is_current && watcher_ && find(bytes, access) != nullptr && !watcher_->still_watches(own)) {
        invalidate(own);
        sweep();
    }
    Registration* found = is_current ? find(bytes, access) : nullptr;
    for (; found != nullptr && (rails & ~found->rails) != 0; found = find(bytes, access)) {
        rails |= found->rails;
        drop(*found);
    }
    if (found != nullptr) {
        if (found->users++ == 0) {
            in_use_.splice(in_use_.end(), idle_, found->place);
            idle_bytes_ -= found->pages.size();
        }
        return {&found->pin, found};
    }
    const bool may_keep = is_current && will_hear_of(bytes);  // before it is pinned
    AddressRange pages = may_keep ? merged(own, access) : own;
    cuda_reg::Pin pin = registry_.pin(from_wire(pages.start), pages.size(), access, rails);
    if (!pin && pages.size() > own.size()) {
        pages = own;
        pin = registry_.pin(from_wire(pages.start), pages.size(), access, rails);
    }
    if (!pin) {
        return {};  // the registry has already evicted all that would help
    }
    ++counters_.host_cache.misses;
    Registration& made =
        in_use_.emplace_back(Registration{pages, access, rails, std::move(pin), 1});
    made.place = std::prev(in_use_.end());
    if (may_keep) {
        keep(made);
    }
    return {&made.pin, &made};
}

void RegistrationCache::keep(Registration& registration) noexcept {
    Index& index = index_of(registration.access);
    for (auto next = index.lower_bound(registration.pages.start);
         next != index.end() && registration.pages.contains(next->second->pages);) {
        drop(*next++->second);
    }
    registration.kept = index.emplace(registration.pages.start, &registration).second;
    assert(registration.kept);
}

void RegistrationCache::release(Entry entry) noexcept {
    auto& registration = *static_cast<Registration*>(entry.token);
    assert(registration.users > 0);
    if (--registration.users > 0) {
        return;
    }
    if (registration.kept) {
        idle_.splice(idle_.end(), in_use_, registration.place);
        idle_bytes_ += registration.pages.size();
        while (idle_bytes_ > most_idle_ || idle_.size() > most_idle_registrations) {
            evict();
        }
    } else {
        in_use_.erase(registration.place);
    }
}

void RegistrationCache::drop(Registration& registration) noexcept {
    assert(registration.kept);
    index_of(registration.access).erase(registration.pages.start);
    registration.kept = false;
    if (registration.users == 0) {
        idle_bytes_ -= registration.pages.size();
        idle_.erase(registration.place);
    }
}

bool RegistrationCache::evict() noexcept {
    if (idle_.empty()) {
        return false;
    }
    drop(idle_.front());
    return true;
}

void RegistrationCache::invalidate(AddressRange pages) noexcept {
    // Another thread may have held the lock as the process forked, and a child has no such thread.
    if (getpid() != process_) {
        return;
    }
    const std::scoped_lock guard(stale_lock_);
    if (stale_count_ < stale_.size()) {
        stale_[stale_count_++] = pages;
        return;
    }
    // If the list of unmapped ranges is full, widen the entry that has to grow least.
    const auto joined = [pages](AddressRange note) {
        return AddressRange{std::min(note.start, pages.start), std::max(note.end, pages.end)};
    };
    AddressRange& nearest = *std::ranges::min_element(stale_, {}, [&](AddressRange note) {
        return (joined(note).end - joined(note).start) - (note.end - note.start);
    });
    nearest = joined(nearest);
}

void RegistrationCache::sweep() noexcept {
    while (has_stale()) {
        AddressRange pages{};
        {
            const std::scoped_lock guard(stale_lock_);  // not across drop(), which frees memory
            pages = stale_[--stale_count_];
        }
        forget_mappings(pages);
        for (Index& index : indexes_) {
            auto later = index.lower_bound(pages.end);
            while (later != index.begin() && std::prev(later)->second->pages.overlaps(pages)) {
                drop(*std::prev(later)->second);
            }
        }
    }
}

}  // namespace vrdma
