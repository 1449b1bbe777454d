// The memory of the last few messages that came early and have been received, for the next ones.
// The heap would take a fifth of a short message's time. It would also give the pages of long ones
// back to the kernel, and to fault them in again takes four times as long as all the copies.
#pragma once

#include <algorithm>
#include <array>

#include "matching/queues.hpp"

namespace vrdma::matching {

class Spares {
  public:
    static constexpr std::size_t most_bytes = std::size_t{1} << 20U;

    /// One that has room for so many bytes, and at most for twice as many. Null if none has.
    [[gnu::always_inline]] Message::Owner take(std::size_t length) noexcept {
        for (std::size_t place = count_; place-- > 0;) {
            if (kept_[place]->room - length <= length) {
                return remove(place);
            }
        }
        return nullptr;
    }

    /// Keeps that one, and frees others if it would then have too much.
    [[gnu::always_inline]] void keep(Message::Owner message) noexcept {
        if (message->room > most_bytes) {
            return;
        }
        while (count_ == kept_.size() || bytes_ + message->room > most_bytes) {
            remove(next_freed_++ % count_);
        }
        bytes_ += message->room;
        kept_[count_++] = std::move(message);
    }

  private:
    [[gnu::always_inline]] Message::Owner remove(std::size_t place) noexcept {
        assert(place < count_);
        bytes_ -= kept_[place]->room;
        std::swap(kept_[place], kept_[--count_]);
        return std::move(kept_[count_]);
    }

    std::array<Message::Owner, 16> kept_;
    std::size_t count_ = 0;
    std::size_t bytes_ = 0;
    std::size_t next_freed_ = 0;  // each place has its turn, so no size that is out of use stays
};

}  // namespace vrdma::matching
