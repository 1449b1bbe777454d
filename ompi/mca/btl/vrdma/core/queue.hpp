// A first-in, first-out list that is threaded through its items' `next`, and so never allocates.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <vector>

namespace vrdma {

template <typename T>
class Queue {
  public:
    [[nodiscard]] bool empty() const noexcept { return head_ == nullptr; }
    [[nodiscard]] T* front() const noexcept { return head_; }

    void push(T& item) noexcept {
        item.next = nullptr;
        (head_ == nullptr ? head_ : tail_->next) = &item;
        tail_ = &item;
    }

    /// Null if empty.
    T* pop() noexcept {
        T* item = head_;
        if (item != nullptr) {
            head_ = item->next;
        }
        return item;
    }

  private:
    T* head_ = nullptr;
    T* tail_ = nullptr;
};

/// Offers the first `most` items to `is_over`, and moves those that go on to the back, so that one
/// call takes no longer when many items wait. Returns how many were over.
template <typename Item, typename Test>
int poll_in_turn(std::list<Item>& items, Test is_over, std::size_t most = 64) {
    int ended = 0;
    for (std::size_t left = std::min(items.size(), most); left > 0; --left) {
        if (is_over(items.front())) {
            items.pop_front();
            ++ended;
        } else {
            items.splice(items.end(), items, items.begin());
        }
    }
    return ended;
}

/// Objects that are used over and over. They keep their address, and their last contents.
template <typename T>
class Recycler {
  public:
    T& take() {
        if (free_.empty()) {
            return *all_.emplace_back(std::make_unique<T>());
        }
        T* item = free_.back();
        free_.pop_back();
        return *item;
    }
    void give(T& item) { free_.push_back(&item); }

  private:
    std::vector<std::unique_ptr<T>> all_;
    std::vector<T*> free_;
};

}  // namespace vrdma
