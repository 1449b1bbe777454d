// A circular list that is threaded through its items, any of which can leave it in constant time.
#pragma once

#include <cassert>

namespace vrdma {

/// An item's place in one list. An item is in several lists through bases of different `slot`.
template <unsigned slot>
struct Link {
    Link* before = nullptr;
    Link* after = nullptr;

    void unlink() noexcept {
        assert(before != nullptr && before->after == this && after->before == this);
        before->after = after;
        after->before = before;
        before = nullptr;
    }
    [[nodiscard]] bool is_linked() const noexcept { return before != nullptr; }
};

template <typename T, unsigned slot = 0>
class List {
  public:
    List() = default;
    List(const List&) = delete;
    List& operator=(const List&) = delete;

    [[nodiscard]] bool empty() const noexcept { return ends_.after == &ends_; }
    /// These three return null at the end.
    [[nodiscard]] T* back() const noexcept { return item_at(ends_.before); }
    [[nodiscard]] T* front() const noexcept { return item_at(ends_.after); }
    [[nodiscard]] T* after(const Link<slot>& item) const noexcept { return item_at(item.after); }

    template <typename Visit>
    void for_each(Visit visit) const {
        for (T* item = front(); item != nullptr; item = after(*item)) {
            visit(*item);
        }
    }

    void push(Link<slot>& item) noexcept {
        item.before = ends_.before;
        item.after = &ends_;
        ends_.before->after = &item;
        ends_.before = &item;
    }

  private:
    T* item_at(Link<slot>* link) const noexcept {
        return link != &ends_ ? static_cast<T*>(link) : nullptr;
    }

    Link<slot> ends_{&ends_, &ends_};
};

}  // namespace vrdma
