#include "ompi/mca/coll/vrdma/operation.hpp"

namespace vrdma::coll {
namespace {

using matching::Outcome;

// After copying or reducing this much, an operation lets go of the lock and of its caller.
constexpr std::size_t bytes_in_a_turn = std::size_t{256} << 10U;
// A turn is longer if the program's only thread in MPI is waiting for the operation anyway.
constexpr std::size_t bytes_in_a_long_turn = std::size_t{4} << 20U;

}  // namespace

void Operation::free_scratch() noexcept {
    scratch_.reset();
    operands.front() = {};
}

void Operation::grow_scratch() noexcept {
    scratch_.reset(
        static_cast<std::byte*>(std::aligned_alloc(Plan::alignment, running_->scratch_size)));
    if (!scratch_) {
        std::terminate();  // as any allocation on the data path does
    }
    operands.front() = {scratch_.get(), running_->scratch_size};
}

void Operation::prepare_for_progress() noexcept {
    if (choice != nullptr) {
        start_ballot();
    }
    matcher_.meet(*context, running_->destinations, running_->sources);
    float_mode_ = InFloatMode::current();

    for (Payload& operand : operands) {
        if (operand.device != nullptr) {
            matcher_.meet(*context, {&context->my_rank, 1}, {&context->my_rank, 1});
            matcher_.transport().copier().follow_kernels(operand);
            follows_kernels_ = true;
        }
    }
}

/// The request is given to the task only if it does not end at once, so a message that comes in
/// time costs no round of progress.
inline bool Operation::receive(int rank, const Payload& room) noexcept {
    if (receives_ > 0 || room.device != nullptr) {
        ++receives_;
        matcher_.start_receive(make_part(rank, room, false));
        return false;
    }
    Part& part = *(spare_receive_ != nullptr ? spare_receive_ : spare_receive_ = &parts_.take());
    part.task = nullptr;
    part.context = context;
    part.rank = rank;
    part.tag = tag;
    part.payload = room;
    part.blocking = blocking;
    matcher_.start_receive(part);
    if (part.is_over || (!in_progress_ && matcher_.poll(part, blocking))) [[likely]] {
        check(part);
        return true;
    }
    spare_receive_ = nullptr;
    ++receives_;
    adopt(part, false);
    return false;
}

bool Operation::go_on() noexcept {
    const ProtocolFace transport = matcher_.transport();
    const std::scoped_lock guard(transport.lock());
    if (outcome == Outcome::done && is_direct() && under_way_.empty() && run_directly())
        [[likely]] {
        return true;
    }
    prepare_for_progress();

    const bool has_ended = run();

    if (!has_ended && !blocking) {
        transport.services().alarm.set();
    }
    if (outcome != Outcome::done) [[unlikely]] {
        transport.run_completions();  // which tells the user why
    }
    return has_ended;
}

bool Operation::run_directly() noexcept {
    // A store to a ring could alias any member, so the loop has its own copies.
    const Payload* const bases = operands.data();
    const Step* const first = running_->steps.data();
    const Step* const end = first + running_->steps.size();
    const auto address_of = [bases](Place place) {
        return bases[place.operand].base + place.offset;
    };
    for (const Step* step = first + next_; step != end; ++step) {
        bool has_ended = true;
        if (step->action == Action::send) {
            has_ended = matcher_.send_now_locked(*context, step->peer, tag,
                                                 {address_of(step->place), step->size}, manner());
        } else if (step->action == Action::receive) {
            has_ended = context->sources.find(step->peer) != nullptr;
            if (has_ended && (!receive(step->peer, {address_of(step->place), step->size}) ||
                              outcome != Outcome::done)) [[unlikely]] {
                next_ = step + 1 - first;
                return false;
            }
        } else if (step->action == Action::reduce) {
            combine(address_of(step->source), address_of(step->place), step->size);
        } else if (step->action == Action::copy) {
            copy_bytes(address_of(step->place), {address_of(step->source), step->size});
        }
        if (!has_ended) [[unlikely]] {
            next_ = step - first;
            return false;
        }
    }
    ++matcher_.transport().services().counters.collectives;
    return true;
}

bool Operation::advance() noexcept {
    in_progress_ = true;
    const bool has_ended = run();
    in_progress_ = false;
    if (has_ended) {
        matcher_.transport().complete(*this);
    }
    return !follows_kernels_ && !(is_voting() && is_linked());
}

bool Operation::kernels_have_run() noexcept {
    for (Payload& operand : operands) {
        const Result state = matcher_.transport().copier().poll_kernels(operand);
        if (state == Result::pending) {
            return false;
        }
        note(state == Result::done ? Outcome::done : Outcome::failed);
    }
    follows_kernels_ = false;
    return true;
}

bool Operation::run() noexcept {
    if (follows_kernels_ && !kernels_have_run()) [[unlikely]] {
        matcher_.resume(*this);
        return false;
    }
    if (is_voting()) [[unlikely]] {
        if (!run_plan()) {
            return false;
        }
        if (!end_ballot()) {
            matcher_.resume(*this);
            return false;
        }
    }
    if (!run_plan()) {
        return false;
    }
    if (host_scratch_) [[unlikely]] {
        leave_device();
    }
    if (is_linked()) {
        unlink();
    }
    ++matcher_.transport().services().counters.collectives;
    return true;
}

void Operation::reduce(const Step& step) noexcept {
    const std::byte* in = operands[step.source.operand].base + step.source.offset;
    std::byte* in_out = operands[step.place.operand].base + step.place.offset;
    if (is_voting()) {
        *in_out &= *in;
    } else if (outcome == Outcome::done) {
        const InFloatMode mode(float_mode_);
        combine(in, in_out, step.size);
    }
}

bool Operation::run_plan() noexcept {
    const std::size_t turn =
        blocking && !matcher_.is_threaded() ? bytes_in_a_long_turn : bytes_in_a_turn;
    for (std::size_t worked = 0; next_ < running_->steps.size(); next_ += copied_ == 0 ? 1 : 0) {
        const Step& step = running_->steps[next_];
        // A turn does not end just before a receive is posted. Its message would be taken from the
        // ring in the meantime, and copied twice.
        if (worked >= turn && step.action != Action::send && step.action != Action::receive &&
            step.action != Action::reduce) {
            matcher_.resume(*this);
            return false;
        }
        // A plan takes a copy or a reduction to have ended before its next step.
        if (host_scratch_ && (step.action == Action::copy || step.action == Action::reduce)) {
            work_on_device(step);
            continue;
        }
        if (device_steps_ > 0) {
            return false;
        }
        switch (step.action) {
            case Action::send:
                send(step);
                worked += std::min(step.size, bytes_in_a_turn / 8);
                break;
            case Action::receive:
                receive(step.peer, payload_at(step.place, step.size));
                break;
            case Action::copy:
                worked += copy(step, bytes_in_a_turn);
                break;
            case Action::reduce:
                reduce(step);
                worked += step.size;
                break;
            default:
                reap();
                if (step.action == Action::wait ? messages_ > 0 : !under_way_.empty()) {
                    return false;
                }
        }
    }
    reap();
    return under_way_.empty() && device_steps_ == 0;
}

void Operation::note(Outcome found) noexcept {
    outcome = outcome == Outcome::done ? found : outcome;
}

void Operation::reap() noexcept {
    while (Completion* completion = ended.pop()) {
        auto& part = static_cast<Part&>(*completion);
        static_cast<Link<1>&>(part).unlink();
        messages_ -= part.is_copy ? 0 : 1;
        receives_ -= part.is_copy || part.is_send ? 0 : 1;
        check(part);
        parts_.give(part);
    }
}

Operation::Part& Operation::make_part(int rank, const Payload& payload, bool is_copy) noexcept {
    Part& part = parts_.take();
    part.context = context;
    part.rank = rank;
    part.tag = tag;
    part.payload = payload;
    part.blocking = blocking;
    adopt(part, is_copy);
    return part;
}

void Operation::adopt(Part& part, bool is_copy) noexcept {
    part.task = this;
    part.is_copy = is_copy;
    under_way_.push(part);
    messages_ += is_copy ? 0 : 1;
}

/// An operation that has failed still takes all of its steps, or the ranks that depend on it would
/// wait for ever. It spoils each message that it sends, and so they fail too: one that should have
/// data has none, and one that should have none has a byte.
void Operation::send(const Step& step) noexcept {
    static std::byte filler{};
    const Payload payload = outcome == Outcome::done ? payload_at(step.place, step.size)
                                                     : Payload{&filler, step.size == 0 ? 1U : 0U};
    if (payload.device != nullptr ||
        !matcher_.send_now_locked(*context, step.peer, tag, payload, manner())) {
        matcher_.start_send(make_part(step.peer, payload, false));
    }
}

/// A peer passes on its failure by a message of the wrong size.
void Operation::check(const Part& part) noexcept {
    const bool is_spoilt =
        !part.is_send &&
        (part.payload.size == 0 ? part.outcome == Outcome::truncated
                                : part.status.size == 0 && part.outcome == Outcome::done);
    note(is_spoilt ? Outcome::failed : part.outcome);
}

std::size_t Operation::copy(const Step& step, std::size_t most) noexcept {
    if (outcome != Outcome::done) [[unlikely]] {
        return copied_ = 0;
    }
    const Payload to = payload_at(step.place, step.size);
    const Payload from = payload_at(step.source, step.size);
    if (to.device != nullptr || from.device != nullptr) [[unlikely]] {
        matcher_.start_receive(make_part(context->my_rank, to, true));
        matcher_.start_send(make_part(context->my_rank, from, true));
        return 0;
    }
    const std::size_t size = std::min(most, step.size - copied_);
    to.part(copied_, size).copy_from(from.part(copied_, size));
    copied_ = copied_ + size < step.size ? copied_ + size : 0;
    return size;
}

}  // namespace vrdma::coll
