// A communicator's posted receives and unexpected messages, searched in constant amortised time.
//
// Most matches are near the front of a queue, so new entries go on a plain list. Those that a long
// search passes over move to a hash index, once. Every entry in the index is therefore older than
// every entry on the list.
#pragma once

#include <cassert>
#include <memory>
#include <new>
#include <unordered_map>
#include <vector>

#include "matching/request.hpp"

namespace vrdma::matching {

/// A source and a tag, of which either may be a wildcard.
struct Pattern {
    int source;
    MatchTag tag;

    [[nodiscard, gnu::always_inline]] bool matches(const Envelope& envelope) const noexcept {
        return (source == envelope.source || source == any_source) &&
               (tag == any_tag ? envelope.tag >= 0 : tag == envelope.tag);
    }
    bool operator==(const Pattern&) const = default;
};

struct PatternHash {
    std::size_t operator()(Pattern pattern) const noexcept {
        return static_cast<std::size_t>(pattern.source) * 0x9e3779b97f4a7c15U + pattern.tag;
    }
};

class PostedQueue {
  public:
    [[nodiscard]] bool empty() const noexcept { return recent_.empty() && index_.empty(); }

    void push(Request& receive) noexcept {
        receive.sequence = 0;
        receive.first_seen = 0;

        recent_.push(receive);
    }

    /// The oldest receive of all if it matches, or else null.
    [[nodiscard, gnu::always_inline]] Request* first_if_matching(
        const Envelope& envelope) const noexcept {
        Request* oldest = index_.empty() ? recent_.front() : nullptr;
        return oldest != nullptr && pattern_of(*oldest).matches(envelope) ? oldest : nullptr;
    }
    /// Removes the oldest receive that matches. Null if none does.
    [[gnu::always_inline]] Request* take(const Envelope& envelope) noexcept {
        Request* oldest = first_if_matching(envelope);
        if (oldest == nullptr) [[unlikely]] {
            return empty() ? nullptr : search(envelope);
        }
        oldest->unlink();
        return oldest;
    }

    void remove(Request& receive) noexcept;

    template <typename Visit>
    void for_each(Visit visit) const {
        for (const auto& [key, receives] : index_) {
            receives.for_each(visit);
        }
        recent_.for_each(visit);
    }
    /// The receives for which `test` holds.
    template <typename Test>
    std::vector<Request*> select(Test test) const {
        std::vector<Request*> found;
        for_each([&](Request& receive) {
            if (test(receive)) {
                found.push_back(&receive);
            }
        });
        return found;
    }

  private:
    static Pattern pattern_of(const Request& receive) noexcept {
        return {receive.rank, receive.tag};
    }
    /// take(), where the oldest of all does not match.
    Request* search(const Envelope& envelope) noexcept;
    Request* search_index(const Envelope& envelope) noexcept;

    List<Request> recent_;
    std::unordered_map<Pattern, List<Request>, PatternHash> index_;  // no list is empty
    std::uint64_t indexed_ = 0;
};

struct Prefetch;

/// What is kept of an Rts that came before its receive. If it was deferred, it is on a list of its
/// endpoint's until its data is asked for.
struct Announcement : Link<0> {
    Rts rts;
    Prefetch* prefetch = nullptr;
};

/// A message that came before its receive, with its data or else its Announcement. In the index it
/// is on a list for each of the four patterns that can match it.
struct Message : Link<0>, Link<1>, Link<2>, Link<3> {
    struct Free {
        void operator()(Message* message) const noexcept { operator delete(message); }
    };
    using Owner = std::unique_ptr<Message, Free>;

    /// With `length` bytes behind it. It takes the memory of the `spare`, if there is one.
    static Owner make(Endpoint& from, Tag kind, const Envelope& envelope, std::size_t size,
                      std::size_t length, Owner spare = nullptr) {
        Message* old = spare.release();
        const std::size_t room = old != nullptr ? old->room : length;
        assert(length <= room);
        void* memory = old != nullptr ? old : operator new(sizeof(Message) + room);
        return Owner(new (memory)
                         Message{{}, {}, {}, {}, &from, envelope, kind, size, length, room});
    }
    std::span<std::byte> bytes() noexcept {
        return {reinterpret_cast<std::byte*>(this + 1), length};
    }
    Announcement& announcement() noexcept {
        assert(kind == tag::rts);
        return *std::launder(reinterpret_cast<Announcement*>(this + 1));
    }
    [[nodiscard]] Status status() const noexcept { return {envelope.source, envelope.tag, size}; }

    Endpoint* from;
    Envelope envelope;
    Tag kind;
    std::size_t size;  // of the program's data
    std::size_t length;
    std::size_t room;              // for that length, or for a later message's
    std::uint64_t send = 0;        // the sender's id for it, if it wants a FIN
    std::uint32_t first_seen = 0;  // by the report's observer; 0 until then
    bool is_whole = true;          // or else its sender's Assembly is filling it
};

class UnexpectedQueue {
  public:
    UnexpectedQueue() = default;
    UnexpectedQueue(const UnexpectedQueue&) = delete;
    UnexpectedQueue& operator=(const UnexpectedQueue&) = delete;
    ~UnexpectedQueue() {
        while (take_any()) {
        }
    }

    [[nodiscard]] bool empty() const noexcept { return count_ == 0; }

    void push(Message::Owner message) noexcept {
        recent_.push(*message.release());
        ++count_;
    }
    /// The oldest message that matches, or null.
    Message* find(Pattern pattern) noexcept {
        if (empty()) {
            return nullptr;
        }
        Message* oldest = exact_.lists.empty() ? recent_.front() : nullptr;
        return oldest != nullptr && pattern.matches(oldest->envelope) ? oldest : search(pattern);
    }
    Message::Owner take(Message& message) noexcept;
    /// Null once it is empty.
    Message::Owner take_any() noexcept;
    template <typename Visit>
    void for_each(Visit visit) const {
        for (const auto& [key, messages] : exact_.lists) {
            messages.for_each(visit);
        }
        recent_.for_each(visit);
    }

  private:
    /// The lists of the patterns that have the wildcards in `slot`'s bits. None is empty.
    template <unsigned slot>
    struct Index {
        void add(Message& message) noexcept;
        void remove(Message& message) noexcept;
        Message* find(Pattern pattern) const noexcept;

        std::unordered_map<Pattern, List<Message, slot>, PatternHash> lists;
    };

    Message* search(Pattern pattern) noexcept;
    Message* search_index(Pattern pattern) const noexcept;
    void move_to_index(Message& message) noexcept;

    std::size_t count_ = 0;
    List<Message> recent_;
    Index<0> exact_;
    Index<1> by_tag_;
    Index<2> by_source_;
    Index<3> all_;
};

}  // namespace vrdma::matching
