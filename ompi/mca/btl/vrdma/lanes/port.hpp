// The inlined way to and from a peer whose messages travel in rings. It is only ever a shortcut:
// where it is closed or says no, the peer's lane does the same work.
#pragma once

#include "lanes/ring.hpp"

namespace vrdma {

class Port {
  public:
    /// The most that try_send() takes.
    static constexpr std::size_t longest = RingLayout::line - RingLayout::word;

    /// These are for the lane. Null closes that direction.
    void send_through(RingWriter* ring) noexcept { out_ = ring; }
    void receive_through(RingReader* ring) noexcept { in_ = ring; }

    [[gnu::always_inline]] bool try_send(Tag tag, Bytes head, Bytes body) noexcept {
        return out_ != nullptr &&
               out_->write_short(
                   tag,
                   head.size() + body.size(), [&](std::byte * room) __attribute__((always_inline)) {
                       copy_short(room, head);
                       copy_short(room + head.size(), body);
                   });
    }

    /// Looks for a message up to `looks()` times, and returns whether there is one. It is likely to
    /// have that size, or 0 if the caller cannot tell. If the caller `may_answer` at once, the line
    /// for that is claimed.
    template <typename Looks>
    [[nodiscard, gnu::always_inline]] bool await(Looks looks, std::size_t likely_size,
                                                 bool may_answer = true) const noexcept {
        if (in_ == nullptr ||
            !((likely_size <= longest && in_->has_message()) ||
              in_->await_message(looks, std::max(likely_size, in_->unasked_size)))) {
            return false;
        }
        if (may_answer) {
            expect_to_send(likely_size);
        }
        return true;
    }
    /// For a caller that is likely to send a message of that size in a moment.
    [[gnu::always_inline]] void expect_to_send(std::size_t size) const noexcept {
        if (size <= RingLayout::longest_claimed && out_ != nullptr) {
            out_->expect_one(size);
        }
    }
    /// Takes that back, as more messages will follow the next.
    void expect_to_send_several() const noexcept {
        if (out_ != nullptr) {
            out_->expect_several();
        }
    }
    /// The cache line of the next message that is sent. It is good for nothing but claim().
    [[nodiscard, gnu::always_inline]] const std::byte* next_line() const noexcept {
        return out_ != nullptr ? out_->next_line() : nullptr;
    }
    /// Starts to take that line from its reader, so that it travels while a short message is made.
    /// The reader has it back after one round trip between the cores, so the message must follow
    /// within that time. This needs no lock, and is harmless if the ring has gone since.
    [[gnu::always_inline]] static void claim(const std::byte* line) noexcept {
        if (processor.polls_with_pauses && line != nullptr) {
            prefetch_to_write(line);
        }
    }
    [[nodiscard, gnu::always_inline]] bool has_message() const noexcept {
        return in_ != nullptr && in_->has_message();
    }
    /// Whether the peer was on another chiplet when a longer message last went, in either
    /// direction.
    [[nodiscard, gnu::always_inline]] bool is_far() const noexcept {
        return (out_ != nullptr && out_->gauge().is_far()) ||
               (in_ != nullptr && in_->is_writer_far());
    }
    /// Whether it is open, and holds no message.
    [[nodiscard]] bool is_drained() const noexcept { return in_ != nullptr && in_->idle(); }
    /// These three are for the message that has been found. Between them, nothing may read from
    /// this port or drop the transport's lock.
    [[nodiscard, gnu::always_inline]] RingMessage peek() const noexcept { return in_->peek(); }
    /// As RingReader::fetch_second(). If there is no second message, it costs a cache miss.
    void fetch_second() const noexcept {
        if (processor.polls_with_pauses) {
            in_->fetch_second();
        }
    }
    [[gnu::always_inline]] void consume() const noexcept {
        if (in_ != nullptr) {  // or the peer has been lost meanwhile
            in_->consume();
        }
    }

    /// For a reader that expects many more messages. If there is none, it leaves the ring alone for
    /// a microsecond. A reader that has caught up takes the line that the writer is filling from
    /// under it, for each message.
    void let_writer_gain() const noexcept {
        if (in_ != nullptr && !in_->has_message()) {
            for (const auto end = Clock::now() + std::chrono::microseconds(1);
                 Clock::now() < end;) {
            }
        }
    }

    /// Gives the likely size of a message that the peer sends unasked, whatever this rank awaits.
    void expect_unasked(std::size_t size) const noexcept {
        if (in_ != nullptr) {
            in_->unasked_size = size;
        }
    }

  private:
    RingWriter* out_ = nullptr;
    RingReader* in_ = nullptr;
};

}  // namespace vrdma
