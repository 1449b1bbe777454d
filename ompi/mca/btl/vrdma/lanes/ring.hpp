// A lock-free queue of messages from one writer to one reader, which may be separate processes.
//
// A record starts on half a cache line with one word that holds its size, its tag and a stamp made
// from its position, so two short messages share a line and the reader polls that line alone. A
// record never wraps: it runs on into slack behind the ring, and the next one starts the next lap.
//
// A record may instead point to a message that lies in its writer's pool. And a ring may start
// small, and grow once into memory that it has not touched until then.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "core/clock.hpp"
#include "core/copy.hpp"
#include "lanes/distance_gauge.hpp"
#include "memory/shared_memory.hpp"

namespace vrdma {

/// A message in a ring, or in the pool of that ring's writer.
struct RingMessage {
    Tag tag;
    Bytes bytes;
};

/// The words by which a ring's reader speaks to its writer. Each has a pair of x86's cache lines,
/// which are fetched together, or one line of any other processor.
struct RingControl {
    static constexpr std::size_t apart = std::max<std::size_t>(cache_line, 128);

    alignas(apart) std::atomic<std::uint64_t> consumed;
    /// The reader may stop polling the ring, so the writer must announce its next message.
    alignas(apart) std::atomic<bool> wants_announcement;
    std::atomic<bool> reads_pool;  // the reader has mapped the writer's
    /// The writer sets this one. It is on another chiplet, and stores long data past the caches.
    std::atomic<bool> is_far;
};

/// Where a ring lies. Its memory and its control start out zeroed.
class RingLayout {
  public:
    /// The size of a line in the ring's format. A processor with longer cache lines has several of
    /// these in one.
    static constexpr std::size_t line = 64;
    static constexpr std::size_t cell = line / 2;  // a record is a whole number of these
    static constexpr std::size_t word = sizeof(std::uint64_t);
    /// A longer record may be followed by a gap, and then by no claims.
    static constexpr std::size_t longest_claimed = 8 * line;

    /// `capacity` is a power of two. It may be less than `max_message`.
    RingLayout(std::byte* memory, std::size_t capacity, RingControl& control)
        : records_(memory), mask_(capacity - 1), control_(&control) {}

    /// Whether a ring that starts with the first capacity may grow to the second.
    static constexpr bool may_grow(std::size_t first, std::size_t capacity,
                                   std::size_t max_message) {
        return footprint(first, max_message) <= capacity / 2;
    }
    static constexpr std::size_t footprint(std::size_t capacity, std::size_t max_message) {
        return capacity + word + max_message;
    }
    /// The gap that suits a message of that size, in a ring or in a pool.
    static std::size_t gap_after(std::size_t size) noexcept {
        return std::min(2 * size, 32 * line) / line * line;
    }
    /// How much of a pool a message takes. Those that come as a stream have no gaps between them.
    static std::size_t room_in_pool(Tag tag, std::size_t size) noexcept {
        return (size + line - 1) / line * line +
               (processor.fetches_past_messages && size > longest_claimed && !tag::is_streamed(tag)
                    ? gap_after(size)
                    : 0);
    }

  protected:
    /// The contents of a record with tag::pooled.
    struct Pointer {
        std::uint32_t offset;
        std::uint32_t size;
        std::uint64_t tag;
    };

    /// The fields of a record's first word, whose low half is the stamp.
    static constexpr unsigned tag_shift = 32;
    static constexpr std::uint64_t gap_flag = std::uint64_t{1} << 40U;
    static constexpr unsigned size_shift = 41;

    [[nodiscard]] std::byte* at(std::uint64_t position) const noexcept {
        return records_ + (position & mask_);
    }
    [[nodiscard]] auto header(std::uint64_t position) const noexcept {
        return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(at(position)));
    }
    [[nodiscard]] RingControl& control() const noexcept { return *control_; }
    [[nodiscard]] std::atomic<std::uint64_t>& consumed() const noexcept {
        return control_->consumed;
    }
    static std::size_t size_in(std::uint64_t header) noexcept { return header >> size_shift; }
    static Tag tag_in(std::uint64_t header) noexcept {
        return static_cast<Tag>(header >> tag_shift);
    }

    [[nodiscard, gnu::always_inline]] std::uint64_t after(std::uint64_t position, std::size_t size,
                                                          bool has_gap = false) const noexcept {
        const std::uint64_t next_lap = (position | mask_) + 1;
        // A longer record ends with a line, so that the next of its kind shares none with it.
        return std::min(next_lap, word + size <= cell
                                      ? position + cell
                                      : (position + word + size + line - 1) / line * line +
                                            (has_gap ? gap_after(size) : 0));
    }
    static std::uint32_t stamp(std::uint64_t position) noexcept {
        return static_cast<std::uint32_t>(position / cell + 1);
    }
    [[nodiscard]] std::size_t capacity() const noexcept { return mask_ + 1; }
    /// Returns the position that follows `position` in a ring that has now grown. It lies half way
    /// through the memory, which the small ring and its slack must not reach.
    std::uint64_t grow_to(std::size_t capacity, std::uint64_t position) noexcept {
        mask_ = capacity - 1;
        return (position | (capacity - 1)) + 1 + capacity / 2;
    }
    /// Whether a message of that size usually travels in the ring itself.
    [[nodiscard]] bool is_small(std::size_t size) const noexcept { return 7 * size <= capacity(); }

  private:
    std::byte* records_;
    std::size_t mask_;  // one less than the capacity
    RingControl* control_;
};

class RingWriter : RingLayout {
  public:
    using RingLayout::capacity;

    using RingLayout::RingLayout;

    /// Called after a message has been written for a reader that wants to be told.
    std::function<void()> announce;

    /// Null while the ring is too full.
    std::byte* reserve(std::size_t size) noexcept {
        return has_room(after(head_, size) - head_) ? at(head_) + word : nullptr;
    }

    /// Whether messages that take so much of the ring, records and all, could be written now.
    bool has_room(std::size_t size) noexcept { return may_reach(head_ + size); }

    /// Whether a message of that size is better placed in the ring than in the pool. It must leave
    /// room for a burst of pointers, and in a small ring leave the slack alone, which then takes no
    /// memory.
    bool suits(std::size_t size) noexcept {
        const bool needs_slack =
            capacity() <= 128 * line && (head_ & (capacity() - 1)) + word + size > capacity();
        return word + size <= line || (is_small(size) && !needs_slack && has_spare_room(size));
    }
    [[nodiscard]] bool may_point() const noexcept {
        return control().reads_pool.load(std::memory_order_relaxed);
    }
    /// The reader is done with all that has been written so far once it has passed this.
    [[nodiscard]] std::uint64_t position() const noexcept { return head_; }
    bool has_passed(std::uint64_t position) noexcept { return may_reach(position + capacity()); }
    /// Whether the reader has taken all that was written.
    bool is_drained() noexcept { return has_passed(head_); }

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
        return size >= shortest_past_caches() && is_reader_far(size);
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

    void commit(Tag tag, std::size_t size) noexcept {
        const std::uint64_t start = head_;
        // Room for a stream's chunks is counted before the first is written, so they take no more.
        const bool is_long = processor.fetches_past_messages && size > longest_claimed;
        const bool has_gap =
            is_long && !tag::is_streamed(tag) && has_spare_room(after(start, size, true) - start);
        publish(after(start, size, has_gap), tag, size, has_gap);
        // The reader's cache has the lines from their last lap. Taking them back now, for another
        // record like this one, keeps that out of the next message's latency.
        // But many such claims hold up a reader that fetches far ahead, and one that awaits this
        // record alone would take those lines back at once.
        if (is_long || (std::exchange(is_answering_, false) && size > 2 * line)) {
            __builtin_prefetch(at(head_ + (head_ - start)));  // which publish() will look at
            return;
        }
        const std::uint64_t end = std::min(head_ + (head_ - start) + lead, limit_);
        for (std::uint64_t position = head_ + lead; position < end; position += line) {
            claim(position);
        }
    }

    /// Sends a message that lies in the pool. There must be room for a cell.
    void commit_pointer(Tag tag, std::size_t offset, std::size_t size) noexcept {
        new (at(head_) + word)
            Pointer{static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(size), tag};
        commit(tag::pooled, sizeof(Pointer));
    }

    /// Tells the reader, and goes on with that capacity. There must be room for a cell. What was
    /// reserved or found to have room before may have to wait until the reader has passed that
    /// record.
    void grow(std::size_t capacity) noexcept {
        publish(head_ + cell, tag::growth, 0, false);
        head_ = grow_to(capacity, head_);
    }

    /// Where the next message will start.
    [[nodiscard]] const std::byte* next_line() const noexcept { return at(head_); }

    /// For a caller that is likely to write one message of that size at once, in answer to one of
    /// the reader's. If it is short, this starts to take its line from the reader.
    [[gnu::always_inline]] void expect_one(std::size_t size) noexcept {
        if (processor.polls_with_pauses) {
            is_answering_ = true;
            if (word + size <= line) {
                claim(head_);
            }
        }
    }
    void expect_several() noexcept { is_answering_ = false; }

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
        // A claim further ahead speeds up a stream, but holds up an answer.
        if (!std::exchange(is_answering_, false)) {
            claim(end + lead);
        }
        return true;
    }

  private:
    /// The reader is polling the next line, and fetches the one beside it too.
    static constexpr std::size_t lead = 2 * line;

    /// For less data, the wait until it has reached memory costs more than that way saves.
    static std::size_t shortest_past_caches() noexcept {
        return (processor.has_fast_string_copy ? 22 : 14) * line;
    }

    /// Each load of the reader's position must be noted in the limit. Otherwise the gauge would
    /// take a value from our own cache for a new one, and the reader for near.
    bool may_reach(std::uint64_t position) noexcept {
        if (position > limit_) {
            limit_ = consumed().load(std::memory_order_acquire) + capacity();
        }
        return position <= limit_;
    }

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

    /// Whether the reader is on another of the processor's chiplets. The caller is about to send
    /// `size` bytes, which count toward the next measurement.
    bool is_reader_far(std::size_t size) noexcept {
        if (processor.has_chiplets && gauge_.wants_sample(size)) [[unlikely]] {
            const DistanceGauge::Sample sample = DistanceGauge::time_load(consumed());
            const std::uint64_t limit = sample.word + capacity();
            const bool is_new = std::exchange(limit_, limit) != limit;
            gauge_.note(is_new ? std::optional(sample.time) : std::nullopt);
            if (control().is_far.load(std::memory_order_relaxed) != gauge_.is_far()) {
                control().is_far.store(gauge_.is_far(), std::memory_order_relaxed);
            }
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
        // There is no fence before this load. The reader makes up for that by polling a while
        // longer.
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (control().wants_announcement.load(std::memory_order_relaxed)) [[unlikely]] {
            control().wants_announcement = false;
            announce();
        }
    }

    void claim(std::uint64_t position) const noexcept { prefetch_to_write(at(position)); }

    std::uint64_t head_ = 0;
    std::uint64_t limit_ = 0;
    std::uint64_t next_look_ = 0;  // the position from which has_spare_room() looks again
    bool is_answering_ = false;

    DistanceGauge gauge_;
};

class RingReader : RingLayout {
  public:
    /// No message is longer than `longest`.
    RingReader(std::byte* memory, std::size_t capacity, RingControl& control, std::size_t longest)
        : RingLayout(memory, capacity, control), longest_(longest) {}

    /// Lets the writer point into its pool, which is mapped there.
    void read_pool(Bytes pool) noexcept {
        pool_ = pool;
        control().reads_pool = true;
    }

    [[nodiscard]] bool has_message() const noexcept {
        return static_cast<std::uint32_t>(header(tail_).load(std::memory_order_acquire)) ==
               stamp(tail_);
    }

    /// Looks for a message, for about as long as `most_looks()` loads from the cache take. It may
    /// also fetch the first `likely_size` bytes at each look. Those then arrive together with the
    /// first line, and not after it.
    template <typename Looks>
    [[nodiscard, gnu::always_inline]] bool await_message(Looks most_looks,
                                                         std::size_t likely_size) const noexcept {
        if (!processor.polls_with_pauses) {
            for (unsigned looks = 0; !has_message();) {
                looks = looks != 0 ? looks : most_looks();
                if (--looks == 0) {
                    return false;
                }
            }
            return true;
        }
        const Bytes likely = is_worth_fetching(likely_size) ? likely_rest(likely_size) : Bytes();
        for (unsigned looks = 0;; looks -= looks_in_a_pause, pause_briefly()) {
            const bool has_come = has_message();
            fetch(likely);
            looks = looks != 0 || has_come ? looks : most_looks();
            if (has_come || looks <= looks_in_a_pause) {
                return has_come;
            }
        }
    }

    /// The next message, of which there must be one. It has tag::pooled if the ring is corrupt.
    [[nodiscard, gnu::always_inline]] RingMessage peek() noexcept {
        const std::uint64_t found = header(tail_).load(std::memory_order_relaxed);
        const RingMessage record{tag_in(found), {at(tail_) + word, size_in(found)}};
        return record.tag != tag::pooled && record.bytes.size() <= longest_ ? record
                                                                            : follow(found);
    }
    /// If another message lies behind the next one, this starts to fetch it, and the header of a
    /// third like it. In a burst they then travel while the next one is copied.
    [[gnu::noinline]] void fetch_second() const noexcept {
        const std::uint64_t second = after_next();
        const std::uint64_t found = header(second).load(std::memory_order_acquire);
        if (static_cast<std::uint32_t>(found) == stamp(second)) {
            __builtin_prefetch(at(second + (second - tail_)));
            const Bytes bytes = message_at(second, found).bytes;
            fetch(bytes.first(std::min(bytes.size(), 64 * line)));
        }
    }
    [[gnu::always_inline]] void consume() noexcept {
        tail_ = after_next();
        if (reads_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
    }

    /// Passes the next message, if there is one, to `take(RingMessage)`, which may call the ring
    /// again.
    template <typename Take>
    bool read(Take take) noexcept {
        if (!has_message()) {
            return false;
        }
        const RingMessage record = peek();
        tail_ = after_next();
        // These come from the writer's cache while the message is matched: the rest of it,
        // and the next header, which is looked at before the program gets to answer.
        for (std::size_t offset = line; offset < std::min(record.bytes.size(), 16 * line);
             offset += line) {
            __builtin_prefetch(record.bytes.data() + offset);
        }
        __builtin_prefetch(at(tail_));
        ++reads_;
        take(record);
        if (--reads_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
        return true;
    }

    /// To be called when a record with tag::growth has just been read.
    void grow(std::size_t capacity) noexcept { tail_ = grow_to(capacity, tail_); }

    std::size_t unasked_size = 0;  // as Port::expect_unasked() has set it

    [[nodiscard, gnu::always_inline]] bool is_writer_far() const noexcept {
        return control().is_far.load(std::memory_order_relaxed);
    }
    /// It changes with each message that is read.
    [[nodiscard]] std::uint64_t position() const noexcept { return tail_; }
    /// Whether this is called from within read().
    [[nodiscard]] bool is_reading() const noexcept { return reads_ > 0; }
    /// Whether every message has been read and is done with.
    [[nodiscard]] bool idle() const noexcept { return reads_ == 0 && !has_message(); }

    static constexpr unsigned looks_in_a_pause = 16;

  private:
    [[gnu::always_inline]] static void fetch(Bytes bytes) noexcept {
        for (std::size_t offset = 0; offset < bytes.size(); offset += line) {
            __builtin_prefetch(bytes.data() + offset);
        }
    }
    [[nodiscard, gnu::always_inline]] bool is_worth_fetching(std::size_t size) const noexcept {
        return size <= processor.longest_fetched ||
               (size <= processor.longest_fetched_from_afar && is_writer_far());
    }
    /// Where the next message would lie if it had that size, but for the line with its header.
    [[nodiscard, gnu::always_inline]] Bytes likely_rest(std::size_t size) const noexcept {
        return is_small(size) && size <= longest_
                   ? Bytes(at(tail_) + line, word + size - std::min(word + size, line))
                   : Bytes(next_in_pool_, std::min(size, longest_));
    }
    /// The position of the record that follows the next one.
    [[nodiscard, gnu::always_inline]] std::uint64_t after_next() const noexcept {
        const std::uint64_t found = header(tail_).load(std::memory_order_relaxed);
        return after(tail_, size_in(found), (found & gap_flag) != 0);
    }
    /// The message of the record that has that position and header.
    [[nodiscard]] RingMessage message_at(std::uint64_t position,
                                         std::uint64_t found) const noexcept {
        const Bytes bytes(at(position) + word, size_in(found));
        if (tag_in(found) != tag::pooled) {
            return bytes.size() <= longest_ ? RingMessage{tag_in(found), bytes} : corrupt;
        }
        const auto pointer = decode<Pointer>(bytes);
        return pointer && pointer->size <= longest_ &&
                       std::size_t{pointer->offset} + pointer->size <= pool_.size()
                   ? RingMessage{static_cast<Tag>(pointer->tag),
                                 pool_.subspan(pointer->offset, pointer->size)}
                   : corrupt;
    }
    [[gnu::noinline]] RingMessage follow(std::uint64_t found) noexcept {
        const RingMessage message = message_at(tail_, found);
        if (message.tag != tag::pooled) {
            const std::size_t offset = message.bytes.data() - pool_.data();
            next_in_pool_ =
                pool_.data() +
                std::min(pool_.size(), offset + room_in_pool(message.tag, message.bytes.size()));
        }
        return message;
    }

    static constexpr RingMessage corrupt{tag::pooled, {}};

    std::uint64_t tail_ = 0;
    unsigned reads_ = 0;  // of messages that are still in use, which the writer must not overwrite
    std::size_t longest_;
    Bytes pool_;
    const std::byte* next_in_pool_ = at(0);  // if the writer sends to no other rank first
};

}  // namespace vrdma
