#include "core/registration_cache.hpp"

#include <algorithm>

#include "core/host_memory.hpp"

namespace vrdma {

RegistrationCache::RegistrationCache(cuda_reg::Registry& registry, Counters& counters)
    : registry_(registry), counters_(counters) {
    registry_.set_evictor([this] { return evict(); });
}

RegistrationCache::~RegistrationCache() {
    registry_.set_evictor(nullptr);
}

void RegistrationCache::start_keeping(bool user_vouches) noexcept {
    try {
        watcher_.emplace([this](AddressRange pages) { invalidate(pages); });
    } catch (const std::system_error& error) {
        why_unwatched_ = error.what();
    }
    keeps_ = watcher_ || user_vouches;
}

bool RegistrationCache::will_hear_of(AddressRange bytes) noexcept {
    if (watcher_) {
        return watcher_->watch(bytes).has_value();
    }
    if (!keeps_ && !why_unwatched_.empty()) {
        counters_.count_fallback("registration cache: " + why_unwatched_);
    }
    return keeps_ && is_private_memory(bytes);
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
    Registration* found = is_current ? find(bytes, access) : nullptr;
    for (; found != nullptr && (rails & ~found->rails) != 0; found = find(bytes, access)) {
        rails |= found->rails;
        drop(*found);
    }
    if (found != nullptr) {
        if (found->users++ == 0) {
            in_use_.splice(in_use_.end(), idle_, found->place);
        }
        return {&found->pin, found};
    }
    const AddressRange pages{bytes.start - bytes.start % cuda_reg::whole_pages(1),
                             cuda_reg::whole_pages(bytes.end)};
    const bool may_keep = is_current && will_hear_of(bytes);  // before it is pinned
    cuda_reg::Pin pin =
        registry_.pin(from_wire(pages.start), pages.end - pages.start, access, rails);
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
    } else {
        in_use_.erase(registration.place);
    }
}

void RegistrationCache::drop(Registration& registration) noexcept {
    assert(registration.kept);
    index_of(registration.access).erase(registration.pages.start);
    registration.kept = false;
    if (registration.users == 0) {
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
    host_memory.forget(pages);
    const std::scoped_lock guard(stale_lock_);
    if (stale_count_ < stale_.size()) {
        stale_[stale_count_++] = pages;
        return;
    }
    // With no room left, the note that has to grow least takes these pages in too.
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
        for (Index& index : indexes_) {
            auto later = index.lower_bound(pages.end);
            while (later != index.begin() && std::prev(later)->second->pages.overlaps(pages)) {
                drop(*std::prev(later)->second);
            }
        }
    }
}

}  // namespace vrdma
