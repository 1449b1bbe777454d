// Device data on its way into messages. It waits for the kernels that came before and for room in
// pinned memory, is copied to the host, and stays there until its owner has sent it.
#pragma once

#include <memory>

#include "devices/copier.hpp"

namespace vrdma {

class Readback {
  public:
    [[nodiscard]] bool has_begun() const noexcept { return state_ != nullptr; }
    /// The copy may still be under way, and then ends unseen.
    void reset() noexcept { state_.reset(); }

    /// Begins with all of a short payload by Copier::read_after_kernels(), if that can be used.
    bool begin_after_kernels(Copier& copier, Payload& payload) noexcept {
        return begin(0, [&](Copier::Take take) {
            return copier.read_after_kernels(payload, std::move(take));
        });
    }
    /// Begins with that part of the payload when it can, and is pending until that is on the host.
    Result poll(Copier& copier, Payload& payload, std::size_t offset, std::size_t size) noexcept {
        if (has_begun()) {
            copier.poll_kernels(payload);
            return state_->result;
        }
        const Result readiness = copier.readiness(payload);
        if (readiness == Result::done) {
            begin(offset, [&](Copier::Take take) {
                return copier.read(payload, offset, size, std::move(take));
            });
        }
        return readiness == Result::failed ? readiness : Result::pending;
    }

    /// The copy's own result, once it has begun.
    [[nodiscard]] Result result() const noexcept { return state_->result; }
    /// Empty unless that part of the payload is here.
    [[nodiscard]] std::optional<Payload> part(std::size_t offset, std::size_t size) const noexcept {
        if (!has_begun() || state_->result != Result::done ||
            offset + size > state_->offset + state_->bytes.size()) {
            return std::nullopt;
        }
        return Payload{state_->bytes.data() + (offset - state_->offset), size};
    }

  private:
    /// It is shared with the copier.
    struct State {
        std::size_t offset = 0;
        Result result = Result::pending;
        std::vector<std::byte> bytes{};
    };

    template <typename Start>
    bool begin(std::size_t offset, Start start) noexcept {
        const auto state = std::make_shared<State>(State{offset});
        if (start([state](Result result, Bytes bytes) {
                *state = {state->offset, result, {bytes.begin(), bytes.end()}};
            })) {
            state_ = state;
        }
        return has_begun();
    }

    std::shared_ptr<State> state_;
};

}  // namespace vrdma
