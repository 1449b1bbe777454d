// A long reduction: the ballot with which it begins, and its steps if it then stays on the device.
#include "ompi/mca/coll/vrdma/operation.hpp"

namespace vrdma::coll {

using matching::Outcome;

void Operation::start_ballot() noexcept {
    use(choice->ballot);
    *operands.front().base = choice->reduction ? std::byte{1} : std::byte{0};
    // Connect now for both of the plans that may follow, because the background thread may be the
    // one to start them.
    matcher_.meet(*context, plan->destinations, plan->sources);
    if (choice->reduction) {
        matcher_.meet(*context, choice->staged.destinations, choice->staged.sources);
    }
}

bool Operation::end_ballot() noexcept {
    if (outcome != Outcome::done || *operands.front().base == std::byte{0}) {
        use(*plan);
        return true;
    }
    Copier& copier = matcher_.transport().copier();
    cuda_reg::GpuContext& device = *choice->device;
    Payload scratch{nullptr, choice->on_device.scratch_size, nullptr, &device};
    Result state = copier.kernel_readiness(device);
    if (state == Result::done && scratch.size > 0) {
        state = copier.take_scratch(scratch);
    }
    if (state == Result::done) {
        host_scratch_ = std::exchange(operands.front(), scratch);
    }
    if (state != Result::pending) {
        use(state == Result::done ? choice->on_device : choice->staged);
    }
    return state != Result::pending;
}

void Operation::work_on_device(const Step& step) noexcept {
    if (outcome != Outcome::done) {
        return;
    }
    ++device_steps_;
    matcher_.transport().copier().combine(
        payload_at(step.place, step.size), payload_at(step.source, step.size).base,
        step.action == Action::reduce ? choice->reduction : std::nullopt, [this](Result result) {
            note(result == Result::done ? Outcome::done : Outcome::failed);
            --device_steps_;
            matcher_.resume(*this);
        });
}

void Operation::leave_device() noexcept {
    matcher_.transport().copier().give_scratch(operands.front());
    operands.front() = *std::exchange(host_scratch_, std::nullopt);
}

}  // namespace vrdma::coll
