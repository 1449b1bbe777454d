#include "ompi/mca/coll/vrdma/staging/reduction.hpp"

#include <deque>

namespace vrdma::coll::staging {

Operands Operands::part(std::size_t first, std::size_t count) const noexcept {
    const std::uint64_t offset = first * (type->super.ub - type->super.lb);
    return {is_in_place() || in_count == 0 ? in : from_wire(to_wire(in) + offset),
            is_in_place() || out_count > 0 ? from_wire(to_wire(out) + offset) : out,
            in_count > 0 ? count : 0,
            out_count > 0 ? count : 0,
            type,
            comm,
            reads_out};
}

Reduction::Reduction(const Operands& operands) : operands_(operands) {
    if (operands.in_is_on_device()) {
        in_.emplace(operands.type, operands.in_count, operands.comm);
    }
    if (operands.out_is_on_device()) {
        out_.emplace(operands.type, operands.is_in_place() ? operands.in_count : operands.out_count,
                     operands.comm);
    }
}

void Reduction::start() {
    fetching.error = delivering.error = OMPI_SUCCESS;
    if (in_) {
        in_->fetch(operands_.in, operands_.in_count, fetching);
    }
    if (out_ && (operands_.is_in_place() || operands_.reads_out)) {
        out_->fetch(operands_.out, operands_.in_count, fetching);
    }
    if (out_ && operands_.out_count > 0) {
        out_->expect(operands_.out, operands_.out_count, delivering);
    }
}

void Reduction::deliver(int result) {
    delivering.note(fetching.error);
    delivering.note(result);
    if (out_ && operands_.out_count > 0) {
        out_->deliver(delivering.error == OMPI_SUCCESS ? operands_.out_count : 0, delivering);
    }
}

int reduce_in_steps(const Operands& operands, std::size_t count, std::size_t step,
                    const std::function<int(const void*, void*, std::size_t)>& exchange) {
    std::deque<Reduction> steps;  // the last, this one and the next
    const auto start = [&](std::size_t first) {
        steps
            .emplace_back(step >= count ? operands
                                        : operands.part(first, std::min(step, count - first)))
            .start();
    };
    Requests all;
    start(0);
    for (std::size_t first = 0; first < count; first += step) {
        Reduction& current = steps.back();
        if (first + step < count) {
            start(first + step);
        }
        current.fetching.wait();
        current.deliver(exchange(current.in(), current.out(), std::min(step, count - first)));
        if (first > 0) {
            all.note(steps.front().delivering.wait());
            steps.pop_front();
        }
    }
    all.note(steps.front().delivering.wait());
    return all.error;
}

}  // namespace vrdma::coll::staging
