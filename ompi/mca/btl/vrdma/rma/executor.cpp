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

void Executor::end(Result result) noexcept {
    has_begun_ = false;
    on_device_.pop()->finish(result);
}

int Executor::progress() noexcept {
    if (idle() || has_begun_) {
        return 0;
    }
    auto& operation = static_cast<Transfer&>(*on_device_.front());
    Memory& memory = *operation.memory;
    const std::size_t offset = memory.offset_of(operation.remote);
    const auto change = [this, &operation, offset](Result result, Bytes bytes) {
        const auto old = load<std::uint64_t>(bytes);
        const std::uint64_t word = operation.atomic.applied_to(old);
        copy_bytes(operation.local, bytes);
        if (result != Result::done || word == old) {
            end(result);
        } else {
            staging_.copier.write(*operation.memory, offset, encode(word),
                                  [this](Result written) { end(written); });
        }
    };
    const Result state = staging_.copier.readiness(memory);
    if (state == Result::failed) {
        end(state);
        return 1;
    }
    has_begun_ =
        state == Result::done && staging_.copier.read(memory, offset, operation.size, change);
    return has_begun_ ? 1 : 0;
}

}  // namespace vrdma::rma
