// Objects that a peer refers to by id. An id is never 0, and is stale once its object is removed.
#pragma once

#include <cassert>
#include <cstdint>
#include <deque>
#include <vector>

namespace vrdma::matching {

/// A T has an `id`, which is its index under a count of that entry's uses, and a `request`, which
/// is null while the entry is free.
template <typename T>
class Table {
  public:
    [[nodiscard]] bool empty() const noexcept { return free_.size() == entries_.size(); }

    T& add() {
        if (free_.empty()) {
            free_.push_back(&entries_.emplace_back());
            entries_.back().id = next_use + entries_.size() - 1;
        }
        T& entry = *free_.back();
        free_.pop_back();
        return entry;
    }

    void remove(T& entry) {
        assert(find(entry.id) == &entry);
        const std::uint64_t id = entry.id + next_use;
        entry = {};
        entry.id = id < next_use ? id + next_use : id;
        free_.push_back(&entry);
    }

    T* find(std::uint64_t id) noexcept {
        T* entry = id % next_use < entries_.size() ? &entries_[id % next_use] : nullptr;
        return entry != nullptr && entry->id == id && entry->request != nullptr ? entry : nullptr;
    }

    /// `visit` may remove the entry.
    template <typename Visit>
    void for_each(Visit visit) {
        for (T& entry : entries_) {
            if (entry.request != nullptr) {
                visit(entry);
            }
        }
    }

  private:
    static constexpr std::uint64_t next_use = std::uint64_t{1} << 32U;

    std::deque<T> entries_;
    std::vector<T*> free_;
};

}  // namespace vrdma::matching
