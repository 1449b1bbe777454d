// One rank's part in a collective operation, as a list of steps. A plan names no address and no
// datatype: it counts in the packed bytes of numbered operands. So ranks whose datatypes or kinds
// of memory differ still send each other the same messages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace vrdma::coll {

/// A byte of an operand.
struct Place {
    std::uint32_t operand = 0;
    std::size_t offset = 0;

    Place operator+(std::size_t bytes) const noexcept { return {operand, offset + bytes}; }
    bool operator==(const Place&) const = default;
};

/// Memory that the operation has to itself: the host's, unless all of it runs on a device.
inline constexpr Place scratch{0};
inline constexpr Place input{1};
inline constexpr Place output{2};
/// Where a program gives each rank's block an address of its own, those are further operands.
constexpr Place listed_block(std::size_t number) {
    return {static_cast<std::uint32_t>(output.operand + 1 + number)};
}

enum class Action : std::uint8_t {
    send,     // starts a message from `place`
    receive,  // starts to receive one into `place`
    /// From `source` to `place`. Between host buffers it ends at once, and otherwise by a join.
    copy,
    reduce,  // combines `source` into `place`, which have no gaps and lie in the same memory
    wait,    // for all messages so far
    join,    // for all messages and copies so far. A plan's end is one too
};

struct Step {
    Action action;
    int peer = 0;
    Place place{};
    Place source{};
    std::size_t size = 0;
};

class Plan {
  public:
    /// The scratch memory that is reserved while this lives may be reserved again afterwards.
    class Scope {
      public:
        explicit Scope(Plan& plan) : plan_(plan), top_(plan.top_) {}
        Scope(const Scope&) = delete;
        Scope& operator=(const Scope&) = delete;
        ~Scope() { plan_.top_ = top_; }

      private:
        Plan& plan_;
        std::size_t top_;
    };

    /// An operand that does not exist as one buffer. Steps may name it until locate_spread().
    static constexpr Place spread{UINT32_MAX};
    /// The `size` bytes of that operand which come before `end` really lie at `place`.
    struct Piece {
        std::size_t end;
        std::size_t size;
        Place place;
    };

    /// Cuts each step on that operand into one for each of the pieces that it touches. Those are in
    /// order.
    void locate_spread(std::span<const Piece> pieces) {
        for (const Step& step : std::exchange(steps, {})) {
            if (step.place.operand != spread.operand) {
                steps.push_back(step);
                continue;
            }
            if (step.size == 0) {  // the other end of an empty message may name another operand
                steps.push_back({step.action, step.peer, {}, {}, 0});
            }
            for (std::size_t done = 0; done < step.size;) {
                const std::size_t start = step.place.offset + done;
                const Piece& piece = *std::ranges::upper_bound(pieces, start, {}, &Piece::end);
                const Step part{step.action, step.peer,
                                piece.place + (start + piece.size - piece.end), step.source + done,
                                std::min(step.size - done, piece.end - start)};
                if (part.action != Action::copy || part.place != part.source) {
                    steps.push_back(part);
                }
                done += part.size;
            }
        }
    }

    void clear() noexcept {
        steps.clear();
        destinations.clear();
        sources.clear();
        scratch_size = longest_step = top_ = 0;
    }

    /// Aligned for any element.
    Place reserve(std::size_t size) noexcept {
        const Place place = scratch + top_;
        top_ += (size + alignment - 1) / alignment * alignment;
        scratch_size = std::max(scratch_size, top_);
        return place;
    }

    void send(int to, Place from, std::size_t size) {
        add({Action::send, to, from, {}, size});

        note(destinations, to);
    }
    void receive(int from, Place to, std::size_t size) {
        add({Action::receive, from, to, {}, size});
        note(sources, from);
    }
    void copy(Place to, Place from, std::size_t size) {
        if (size > 0 && to != from) {
            add({Action::copy, 0, to, from, size});
        }
    }
    void reduce(Place into, Place from, std::size_t size) {
        if (size > 0) {
            add({Action::reduce, 0, into, from, size});
        }
    }
    /// A copy that fills the time in which messages travel, with the steps that `receive()` adds.
    /// A short copy comes first, so that those find their messages there. A long one comes last, so
    /// that their messages find them.
    template <typename Receive>
    void copy_meanwhile(Place to, Place from, std::size_t size, Receive receive) {
        const bool is_short = size <= std::size_t{128} << 10U;
        copy(to, from, is_short ? size : 0);
        receive();
        copy(to, from, is_short ? 0 : size);
    }
    /// How many bytes a team reduces at a time. `usual` is the size that suits the CPU.
    [[nodiscard]] std::size_t piece(std::size_t usual, std::size_t element) const noexcept {
        return (is_coarse ? std::size_t{64} << 20U : usual) / element * element;
    }
    void wait() { steps.push_back({Action::wait}); }
    void join() { steps.push_back({Action::join}); }

    static constexpr std::size_t alignment = 64;

    std::vector<Step> steps;
    /// The ranks that the steps name. One may be listed several times.
    std::vector<int> destinations;
    std::vector<int> sources;
    std::size_t scratch_size = 0;
    std::size_t longest_step = 0;

    /// Whether an eager message goes in one piece. Pieces let its receiver copy while its sender
    /// does, but that gains nothing if the receiver is busy with another message.
    bool sends_whole = false;

    bool is_coarse = false;  // as in its Shape

  private:
    void add(const Step& step) {
        steps.push_back(step);
        longest_step = std::max(longest_step, step.size);
    }
    static void note(std::vector<int>& ranks, int rank) {
        if (ranks.empty() || ranks.back() != rank) {
            ranks.push_back(rank);
        }
    }

    std::size_t top_ = 0;
};

}  // namespace vrdma::coll
