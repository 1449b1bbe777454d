#include "rma/executor.hpp"

#include <atomic>
#include <utility>

namespace vrdma::rma {

void Executor::start(Transfer& operation) noexcept {
    if (operation.memory->device != nullptr) {
        on_device_.push(operation);
        return;
    }
    // Other ranks of this node may have the word mapped too.
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(from_wire(operation.remote)));
    std::uint64_t old = word.load();
    while (!word.compare_exchange_weak(old, operation.atomic.applied_to(old))) {
    }
    std::memcpy(operation.local, &old, sizeof old);
    operation.finish(Result::done);
}

int Executor::progress() noexcept {
    const Result result =
        idle() ? Result::pending : advance(static_cast<Transfer&>(*on_device_.front()));
    if (result == Result::pending) {
        return 0;
    }
    if (slot_ != nullptr) {
        staging_.give_slot(slot_);
    }
    writing_back_ = false;
    on_device_.pop()->finish(result);
    return 1;
}

Result Executor::advance(Transfer& operation) noexcept {
    Memory& memory = *operation.memory;
    if (slot_ == nullptr) {
        const Result settled = staging_.memories.poll_kernel_event(memory);
        if (settled != Result::done) {
            return settled;
        }
        slot_ = staging_.take_slot(operation.peer->lane.inbound());
        return slot_ == nullptr
                   ? Result::pending
                   : staging_.copy({memory, operation.remote, {slot_->data, operation.size}, true},
                                   copying_);
    }
    const Result copied = staging_.poll(copying_);
    if (copied != Result::done || std::exchange(writing_back_, true)) {
        return copied;
    }
    std::memcpy(operation.local, slot_->data, operation.size);
    auto& word = *reinterpret_cast<std::uint64_t*>(slot_->data);
    const std::uint64_t old = std::exchange(word, operation.atomic.applied_to(word));
    return word == old
               ? Result::done
               : staging_.copy({memory, operation.remote, {slot_->data, operation.size}, false},
                               copying_);
}

}  // namespace vrdma::rma
