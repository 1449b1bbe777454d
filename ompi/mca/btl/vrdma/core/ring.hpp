// A lock-free queue of messages from one writer to one reader, which may be separate processes.
//
// A record starts on a cache line with one word that holds its size, its tag and a stamp made from
// its position, so a short message costs one line and the reader polls that line alone. A record
// never wraps: it runs on into slack behind the ring, and the next one starts the next lap.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/wire.hpp"

namespace vrdma {

/// Where a ring lies. Its memory starts out zeroed.
class RingLayout {
  public:
    static constexpr std::size_t line = 64;
    static constexpr std::size_t word = sizeof(std::uint64_t);
    /// Two lines for the reader's position, as processors fetch lines in pairs.
    static constexpr std::size_t control = 2 * line;

    /// `capacity` is a power of two. It may be less than `max_message`.
    RingLayout(std::byte* memory, std::size_t capacity)
        : records_(memory + control), capacity_(capacity) {}

    static constexpr std::size_t footprint(std::size_t capacity, std::size_t max_message) {
        return control + capacity + word + max_message;
    }

  protected:
    [[nodiscard]] std::byte* at(std::uint64_t position) const noexcept {
        return records_ + (position & (capacity_ - 1));
    }
    [[nodiscard]] auto header(std::uint64_t position) const noexcept {
        return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(at(position)));
    }
    [[nodiscard]] auto consumed() const noexcept {
        return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(records_ - control));
    }
    [[nodiscard]] std::uint64_t after(std::uint64_t position, std::size_t size) const noexcept {
        const std::uint64_t next_lap = (position | (capacity_ - 1)) + 1;
        return std::min(next_lap, position + (word + size + line - 1) / line * line);
    }
    static std::uint32_t stamp(std::uint64_t position) noexcept {
        return static_cast<std::uint32_t>(position / line + 1);
    }
    [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  private:
    std::byte* records_;
    std::size_t capacity_;
};

class RingWriter : RingLayout {
  public:
    using RingLayout::RingLayout;

    /// Null while the ring is too full.
    std::byte* reserve(std::size_t size) noexcept {
        const std::uint64_t end = after(head_, size);
        if (end > limit_) {
            limit_ = consumed().load(std::memory_order_acquire) + capacity();
            if (end > limit_) {
                return nullptr;
            }
        }
        return at(head_) + word;
    }

    void commit(Tag tag, std::size_t size) noexcept {
        const std::uint64_t end = after(head_, size);
        // Payload of an earlier lap must not pass for the next header. Looking is far cheaper than
        // clearing, which would take the line from the reader.
        const std::uint64_t stale = header(end).load(std::memory_order_relaxed);
        if (static_cast<std::uint32_t>(stale) == stamp(end)) {
            header(end).store(~stale, std::memory_order_relaxed);
        }
        header(head_).store(stamp(head_) | std::uint64_t{tag} << 32U | std::uint64_t{size} << 40U,
                            std::memory_order_release);
        head_ = end;
    }

  private:
    std::uint64_t head_ = 0;
    std::uint64_t limit_ = 0;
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
        const std::size_t size = found >> 40U;
        tail_ = after(position, size);
        ++lent_;
        take(static_cast<Tag>(found >> 32U), Bytes(at(position) + word, size));
        if (--lent_ == 0) {
            consumed().store(tail_, std::memory_order_release);
        }
        return true;
    }

    /// Whether every message has been read and is done with.
    [[nodiscard]] bool idle() const noexcept {
        const std::uint64_t found = header(tail_).load(std::memory_order_acquire);
        return lent_ == 0 && static_cast<std::uint32_t>(found) != stamp(tail_);
    }

  private:
    std::uint64_t tail_ = 0;
    unsigned lent_ = 0;  // messages still in use, which the writer must not overwrite
};

}  // namespace vrdma
