#include "matching/queues.hpp"

namespace vrdma::matching {
namespace {

// Passing over this many entries costs about as much as putting one in the index and finding it.
constexpr unsigned short_search = 16;

constexpr unsigned wild_source = 1;
constexpr unsigned wild_tag = 2;

constexpr Pattern widened(const Envelope& envelope, unsigned wildcards) {
    return {(wildcards & wild_source) != 0 ? any_source : envelope.source,
            (wildcards & wild_tag) != 0 ? any_tag : envelope.tag};
}

/// Returns the first entry of `recent` that matches. If the search is long, all entries before that
/// one move to `index`.
template <typename T, typename Matches, typename Index>
T* search_list(List<T>& recent, Matches matches, Index index) {
    T* found = recent.front();
    unsigned passed = 0;
    for (; found != nullptr && !matches(*found); found = recent.after(*found)) {
        ++passed;
    }
    while (passed > short_search && recent.front() != found) {
        index(*recent.front());
    }
    return found;
}

}  // namespace

Request* PostedQueue::search_index(const Envelope& envelope) noexcept {
    Request* oldest = nullptr;
    for (unsigned wildcards = 0; wildcards < (envelope.tag >= 0 ? 4 : 2); ++wildcards) {
        const auto list = index_.find(widened(envelope, wildcards));
        Request* first = list != index_.end() ? list->second.front() : nullptr;
        if (first != nullptr && (oldest == nullptr || first->sequence < oldest->sequence)) {
            oldest = first;
        }
    }
    return oldest;
}

Request* PostedQueue::search(const Envelope& envelope) noexcept {
    Request* found = index_.empty() ? nullptr : search_index(envelope);
    if (found == nullptr) {
        found = search_list(
            recent_, [&](const Request& receive) { return pattern_of(receive).matches(envelope); },
            [this](Request& receive) {
                receive.unlink();
                receive.sequence = ++indexed_;
                index_[pattern_of(receive)].push(receive);
            });
    }
    if (found != nullptr) {
        remove(*found);
    }
    return found;
}

void PostedQueue::remove(Request& receive) noexcept {
    const bool alone = receive.before == receive.after;
    receive.unlink();
    if (receive.sequence != 0 && alone) {
        index_.erase(pattern_of(receive));
    }
}

template <unsigned slot>
void UnexpectedQueue::Index<slot>::add(Message& message) noexcept {
    const Pattern pattern = widened(message.envelope, slot);
    if (pattern.matches(message.envelope)) {
        lists[pattern].push(message);
    }
}

template <unsigned slot>
void UnexpectedQueue::Index<slot>::remove(Message& message) noexcept {
    Link<slot>& link = message;
    if (link.is_linked()) {
        const bool alone = link.before == link.after;
        link.unlink();
        if (alone) {
            lists.erase(widened(message.envelope, slot));
        }
    }
}

template <unsigned slot>
Message* UnexpectedQueue::Index<slot>::find(Pattern pattern) const noexcept {
    const auto list = lists.find(pattern);
    return list != lists.end() ? list->second.front() : nullptr;
}

Message* UnexpectedQueue::search_index(Pattern pattern) const noexcept {
    if (pattern.tag == any_tag) {
        return pattern.source == any_source ? all_.find(pattern) : by_source_.find(pattern);
    }
    return pattern.source == any_source ? by_tag_.find(pattern) : exact_.find(pattern);
}

void UnexpectedQueue::move_to_index(Message& message) noexcept {
    message.Link<0>::unlink();
    exact_.add(message);
    by_tag_.add(message);
    by_source_.add(message);
    all_.add(message);
}

Message* UnexpectedQueue::search(Pattern pattern) noexcept {
    Message* found = exact_.lists.empty() ? nullptr : search_index(pattern);
    return found != nullptr
               ? found
               : search_list(
                     recent_, [&](const Message& each) { return pattern.matches(each.envelope); },
                     [this](Message& each) { move_to_index(each); });
}

Message::Owner UnexpectedQueue::take(Message& message) noexcept {
    assert(count_ > 0);
    --count_;
    if (message.Link<1>::is_linked()) {  // as it is just when it is in the index
        exact_.remove(message);
        by_tag_.remove(message);
        by_source_.remove(message);
        all_.remove(message);
    } else {
        message.Link<0>::unlink();
    }
    return Message::Owner(&message);
}

Message::Owner UnexpectedQueue::take_any() noexcept {
    Message* any = exact_.lists.empty() ? recent_.front() : exact_.lists.begin()->second.front();
    return any != nullptr ? take(*any) : nullptr;
}

}  // namespace vrdma::matching
