// A lock-free queue of messages from one writer to one reader, which may be separate processes.
//
// A record starts on half a cache line with one word that holds its size, its tag and a stamp made
// from its position, so two short messages share a line and the reader polls that line alone. A
// record never wraps: it runs on into slack behind the ring, and the next one starts the next lap.
//
// The writer may leave a gap after a record. An AMD processor that copies a record goes on to fetch
// the lines behind it, and the writer would have to take those back to write the next one there.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/copy.hpp"
#include "lanes/distance_gauge.hpp"

namespace vrdma {

/// Where a ring lies. Its memory starts out zeroed.
class RingLayout {
  public:
    /// The size of a line in the ring's format. A processor with longer cache lines has several of
    /// these in one.
    static constexpr std::size_t line = 64;
    static constexpr std::size_t cell = line / 2;  // a record is a whole number of these
    static constexpr std::size_t word = sizeof(std::uint64_t);
    /// The space for the reader's position. It covers a pair of x86's cache lines, which are
    /// fetched together, or one line of any other processor.
    static constexpr std::size_t control = 4 * line;

    /// `capacity` is a power of two. It may be less than `max_message`.
    RingLayout(std::byte* memory, std::size_t capacity)
        : records_(memory + control), capacity_(capacity) {}

    static constexpr std::size_t footprint(std::size_t capacity, std::size_t max_message) {
        return control + capacity + word + max_message;
    }

  protected:
    /// The fields of a record's first word, whose low half is the stamp.
    static constexpr unsigned tag_shift = 32;
    static constexpr std::uint64_t gap_flag = std::uint64_t{1} << 40U;
    static constexpr unsigned size_shift = 41;

    [[nodiscard]] std::byte* at(std::uint64_t position) const noexcept {
        return records_ + (position & (capacity_ - 1));
    }
    [[nodiscard]] auto header(std::uint64_t position) const noexcept {
        return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(at(position)));
    }
    [[nodiscard]] auto consumed() const noexcept {
        return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(records_ - control));
    }
    static std::size_t size_in(std::uint64_t header) noexcept { return header >> size_shift; }
    static Tag tag_in(std::uint64_t header) noexcept {
        return static_cast<Tag>(header >> tag_shift);
    }
    /// How far the processor fetches beyond a record grows with the record's size.
    static std::size_t gap_after(std::size_t size) noexcept {
        return std::min(2 * size, 32 * line) / line * line;
    }
    [[nodiscard]] std::uint64_t after(std::uint64_t position, std::size_t size,
                                      bool has_gap = false) const noexcept {
        const std::uint64_t next_lap = (position | (capacity_ - 1)) + 1;
        // A longer record ends with a line, so that the next of its kind shares none with it.
        return std::min(next_lap, word + size <= cell
                                      ? position + cell
                                      : (position + word + size + line - 1) / line * line +
                                            (has_gap ? gap_after(size) : 0));
    }
    static std::uint32_t stamp(std::uint64_t position) noexcept {
        return static_cast<std::uint32_t>(position / cell + 1);
    }
    [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  private:
    std::byte* records_;
    std::size_t capacity_;
};

class RingWriter : RingLayout {
  public:
    using RingLayout::capacity;

    RingWriter(std::byte* memory, std::size_t capacity, bool leaves_gaps = is_amd)
        : RingLayout(memory, capacity), leaves_gaps_(leaves_gaps) {}

    /// Null while the ring is too full.
    std::byte* reserve(std::size_t size) noexcept {
        return has_room(after(head_, size) - head_) ? at(head_) + word : nullptr;
    }

    /// Whether messages that take so much of the ring, records and all, could be written now.
    bool has_room(std::size_t size) noexcept {
        if (head_ + size > limit_) {
            limit_ = consumed().load(std::memory_order_acquire) + capacity();
        }
        return head_ + size <= limit_;
    }

    /// Whether the reader has taken all that was written.
    [[nodiscard]] bool is_drained() const noexcept {
        return consumed().load(std::memory_order_relaxed) == head_;
    }

    /// Copies data to room that was reserved, in the way that gets it to the reader soonest.
    [[gnu::always_inline]] void copy_in(std::byte* room, Bytes data) noexcept {
        if (data.size() <= line) {
            copy_short(room, data);
        } else {
            copy_for_peer(room, data, bypasses_caches(data.size()));
        }
    }
    /// Whether copy_in() takes so much data past the caches.
    [[gnu::always_inline]] bool bypasses_caches(std::size_t size) noexcept {
        return size >= shortest_past_caches && is_reader_far(size);
    }

    [[nodiscard]] DistanceGauge& gauge() noexcept { return gauge_; }

    /// Copies `head`, then `body`, to room that was reserved. The first line is written last, or
    /// the reader, which polls it, would take it back before commit() has stamped it.
    void fill(std::byte* room, Bytes head, Bytes body) noexcept {
        const std::size_t left_in_line = line - word - std::min(line - word, head.size());
        const Bytes in_line = body.first(std::min(body.size(), left_in_line));
        copy_in(room + head.size() + in_line.size(), body.subspan(in_line.size()));
        copy_bytes(room, head);
        copy_short(room + head.size(), in_line);
    }

    /// The same for a head of a known size, and a body that reaches past the first line.
    template <WireFormat Head>
    [[gnu::always_inline]] void fill_long(std::byte* room, const Head& head, Bytes body) noexcept {
        constexpr std::size_t in_line = line - word - sizeof head;
        copy_in(room + line - word, body.subspan(in_line));
        std::memcpy(room + sizeof head, body.data(), in_line);
        std::memcpy(room, &head, sizeof head);
    }

    void commit(Tag tag, std::size_t size) noexcept {
        const std::uint64_t start = head_;
        // Room for a stream's chunks is counted before the first is written, so they take no more.
        const bool has_gap = leaves_gaps_ && size > longest_claimed && tag != tag::chunk &&
                             has_spare_room(after(start, size, true) - start);
        publish(after(start, size, has_gap), tag, size, has_gap);
        // The reader's cache has the lines from their last lap. Taking them back now, for another
        // record like this one, keeps that out of the next message's latency.
        // On AMD's processors, many such claims hold up the reader, which is fetching this record.
        if (size > longest_claimed && is_amd) {
            return;
        }
        const std::uint64_t end = std::min(head_ + (head_ - start) + lead, limit_);
        for (std::uint64_t position = head_ + lead; position < end; position += line) {
            claim(position);
        }
    }

    /// For a caller that is likely to write a short message at once. Starts to take its line from
    /// the reader, so that the line travels while the message is made.
    [[gnu::always_inline]] void expect_short() const noexcept {
        if (is_amd) {
            claim(head_);
        }
    }

    /// Has `fill(std::byte*)` write all of a message at once. False if it is longer than a line, or
    /// the ring may be full.
    template <typename Fill>
    [[gnu::always_inline]] bool write_short(Tag tag, std::size_t size, Fill fill) noexcept {
        const std::uint64_t start = head_;
        if (size > line - word || start + lead + 2 * line > limit_) {
            return false;
        }
        const std::uint64_t end = after(start, size);
        fill(at(start) + word);
        publish(end, tag, size, false);
        claim(end + lead);
        return true;
    }

  private:
    /// The reader is polling the next line, and fetches the one beside it too.
    static constexpr std::size_t lead = 2 * line;
    /// On AMD's processors, a longer record is followed by a gap, and by no claims.
    static constexpr std::size_t longest_claimed = 8 * line;
    /// For less data, the wait until it has reached memory costs more than that way saves.
    static constexpr std::size_t shortest_past_caches = 14 * line;

    /// Whether half of the ring would still be free. That half is kept for a burst of messages.
    /// While it is in use, this seldom asks the reader, as that takes a cache line from it.
    bool has_spare_room(std::size_t size) noexcept {
        size += capacity() / 2;
        if (head_ + size > limit_ && head_ >= next_look_) {
            next_look_ = head_ + capacity() / 8;
            return has_room(size);
        }
        return head_ + size <= limit_;
    }

    /// Whether the reader is on another of an AMD processor's chiplets. The caller is about to send
    /// `size` bytes, which count toward the next measurement.
    bool is_reader_far(std::size_t size) noexcept {
        if (is_amd && gauge_.wants_sample(size)) [[unlikely]] {
            const DistanceGauge::Sample sample = DistanceGauge::time_load(consumed());
            const std::uint64_t limit = sample.word + capacity();
            const bool is_new = std::exchange(limit_, limit) != limit;
            gauge_.note(is_new ? std::optional(sample.time) : std::nullopt);
        }
        return gauge_.is_far();
    }

    [[gnu::always_inline]] void publish(std::uint64_t end, Tag tag, std::size_t size,
                                        bool has_gap) noexcept {
        assert(size_in(std::uint64_t{size} << size_shift) == size);
        const std::uint64_t start = std::exchange(head_, end);
        const auto mine = header(start);
        const auto next = header(end);
        // Old payload where the next header goes could look like a valid one. It is overwritten
        // only then, as a store takes the cache line from the reader.
        const std::uint64_t stale = next.load(std::memory_order_relaxed);
        if (static_cast<std::uint32_t>(stale) == stamp(end)) [[unlikely]] {
            next.store(~stale, std::memory_order_relaxed);
        }
        mine.store(stamp(start) | std::uint64_t{tag} << tag_shift | (has_gap ? gap_flag : 0) |
                       std::uint64_t{size} << size_shift,
                   std::memory_order_release);
    }

    void claim(std::uint64_t position) const noexcept { prefetch_to_write(at(position)); }

    std::uint64_t head_ = 0;
    std::uint64_t limit_ = 0;
    std::uint64_t next_look_ = 0;  // the position from which has_spare_room() looks again
    bool leaves_gaps_;
    DistanceGauge gauge_;
};

class RingReader : RingLayout {
  public:
    using RingLayout::RingLayout;

    /// Passes the next message, if there is one, to `take(tag, bytes)`, which may call read()
    /// again.
    template <typename Take>
    bool read(Take take) noexcept {
        const std::uint64_t position = tail_;
        const std::uint64_t found = header(position).load(std::memory_order_acquire);
        if (static_cast<std::uint32_t>(found) != stamp(position)) {
            return false;
        }
        const std::size_t size = size_in(found);
        tail_ = after(position, size, (found & gap_flag) != 0);
        // These come from the writer's cache while the message is matched: the rest of it,
        // and the next header, which is looked at before the program gets to answer.
        for (std::size_t offset = line; offset < std::min(word + size, 16 * line); offset += line) {
            __builtin_prefetch(at(position) + offset);
        }
        __builtin_prefetch(at(tail_));
        ++lent_;
        take(tag_in(found), Bytes(at(position) + word, size));
        if (--lent_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
        return true;
    }

    /// Shows the next message, if there is one, to `take(tag, bytes)`. It is used up only if that
    /// returns true. `take` may not call the ring.
    template <typename Take>
    [[gnu::always_inline]] bool read_if(Take take) noexcept {
        const std::uint64_t found = header(tail_).load(std::memory_order_acquire);
        const std::size_t size = size_in(found);
        if (static_cast<std::uint32_t>(found) != stamp(tail_) ||
            !take(tag_in(found), Bytes(at(tail_) + word, size))) {
            return false;
        }
        tail_ = after(tail_, size, (found & gap_flag) != 0);
        if (lent_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
        return true;
    }

    /// A second reader, which starts where this one is. What it reads stays in the ring, and will
    /// be read again unless this one catches up with it.
    [[nodiscard]] RingReader scout() const noexcept {
        RingReader scout = *this;
        ++scout.lent_;
        return scout;
    }
    void catch_up_with(const RingReader& scout) noexcept {
        tail_ = scout.tail_;
        if (lent_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
    }

    /// For a reader that has fallen behind: starts to fetch the records after the next few.
    void look_ahead() const noexcept { __builtin_prefetch(at(tail_ + 4 * line)); }

    [[nodiscard]] bool has_message() const noexcept {
        return static_cast<std::uint32_t>(header(tail_).load(std::memory_order_acquire)) ==
               stamp(tail_);
    }
    /// Looks for a message, for about as long as so many loads from the cache take.
    ///
    /// On AMD's processors it pauses between looks, so as not to take the line from a writer that
    /// is filling it. It also fetches the first `likely_size` bytes at each look. Those then arrive
    /// together with the first line, and not after it.
    [[nodiscard, gnu::always_inline]] bool await_message(
        unsigned looks, std::size_t likely_size = 0) const noexcept {
        if (!is_amd) {
            while (!has_message()) {
                if (--looks == 0) {
                    return false;
                }
            }
            return true;
        }
        for (;; looks -= looks_in_a_pause, pause_briefly()) {
            const bool has_come = has_message();
            for (std::size_t offset = line; offset < word + likely_size; offset += line) {
                __builtin_prefetch(at(tail_) + offset);
            }
            if (has_come || looks <= looks_in_a_pause) {
                return has_come;
            }
        }
    }
    /// Call this only if there is a message.
    [[nodiscard]] Tag next_tag() const noexcept {
        return tag_in(header(tail_).load(std::memory_order_relaxed));
    }
    /// Whether this is called from within read().
    [[nodiscard]] bool is_reading() const noexcept { return lent_ > 0; }
    /// Whether every message has been read and is done with.
    [[nodiscard]] bool idle() const noexcept { return lent_ == 0 && !has_message(); }

  private:
    static constexpr unsigned looks_in_a_pause = 16;

    std::uint64_t tail_ = 0;
    unsigned lent_ = 0;  // messages still in use, which the writer must not overwrite
};

}  // namespace vrdma
