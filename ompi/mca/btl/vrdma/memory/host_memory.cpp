#include "memory/host_memory.hpp"

#include <algorithm>

namespace vrdma {
namespace {

// To look up a mapping takes as long as some thousands of the driver's answers. So after the first
// few, each must be paid for by so many answers that it might have saved.
constexpr std::uint64_t answers_for_a_look_up = 4096;
constexpr std::uint64_t free_look_ups = 32;

}  // namespace

void HostMemory::survey() {
    heap_start_ = heap_start();
    stack_ = main_stack();
    variables_ = program_data();
}

void HostMemory::rely_on_hooks(bool are_in) noexcept {
    is_hooked_ = are_in;
    debt_ = 0;
    forget({0, UINT64_MAX});
}

bool HostMemory::is_anonymous(std::uint64_t address) noexcept {
    if (std::ranges::any_of(anonymous_, [&](const Mapping& mappings) {
            return mappings.start <= address && address < mappings.end;
        })) {
        return true;
    }
    debt_ -= debt_ > 0 ? 1 : 0;
    if (debt_ > answers_for_a_look_up * (free_look_ups - 1)) {
        return false;
    }
    debt_ += answers_for_a_look_up;
    // Another thread may unmap part of these mappings, and map it again, before they are on the
    // list.
    const std::uint64_t losses = losses_;
    const std::optional<AddressRange> found = anonymous_extent({address, address + 1});
    if (found) {
        Mapping& entry = anonymous_.at(next_anonymous_++ % anonymous_.size());
        entry.start = found->start;
        entry.end = found->end;
        if (losses_ != losses) {
            entry.end = 0;
        }
    }
    return found.has_value();
}

void HostMemory::remember(const void* address) noexcept {
    if (!is_hooked_ || is_learning_.exchange(true, std::memory_order_acquire)) {
        return;
    }
    has_pages_ = true;
    const auto number = reinterpret_cast<std::uintptr_t>(address);
    if (is_anonymous(number)) {
        pages_.at(slot_of(number / page_size)) = ~(number / page_size);
    }
    is_learning_.store(false, std::memory_order_release);
}

void HostMemory::forget(AddressRange range) noexcept {
    if (!has_pages_) {
        return;
    }
    ++losses_;
    for (Mapping& mappings : anonymous_) {
        if (range.overlaps({mappings.start, mappings.end})) {
            mappings.end = 0;
        }
    }
    const AddressRange lost{range.start / page_size, (range.end - 1) / page_size + 1};
    for (std::atomic<std::uint64_t>& slot : pages_) {
        const std::uint64_t page = ~slot.load(std::memory_order_relaxed);
        if (page >= lost.start && page < lost.end) {
            slot = 0;
        }
    }
}

}  // namespace vrdma
