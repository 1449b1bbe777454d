#include "ompi/mca/coll/vrdma/operation.hpp"

namespace vrdma::coll {
namespace {

using matching::Outcome;

// After copying or reducing this much, an operation lets go of the lock and of its caller.
constexpr std::size_t bytes_in_a_turn = std::size_t{256} << 10U;
// A turn is longer if the program's only thread in MPI is waiting for the operation anyway.
constexpr std::size_t bytes_in_a_long_turn = std::size_t{4} << 20U;
// Less data reaches several ranks sooner as a copy in each of their rings.
constexpr std::size_t shortest_shared = 512;

}  // namespace

void Operation::free_scratch() noexcept {
    scratch_.reset();
    operands.front() = {};
}

void Operation::grow_scratch(std::size_t size) noexcept {
    scratch_.reset(static_cast<std::byte*>(std::aligned_alloc(Plan::alignment, size)));
    if (!scratch_) {
        std::terminate();  // as any allocation on the data path does
    }
    operands.front() = {scratch_.get(), size};
}

/// Only a program's thread can connect, so this is done before start() returns at the latest.
void Operation::meet() noexcept {
    if (std::exchange(has_met_, true)) {
        return;
    }
    for (const Plan* each : {plan.get(), choice ? choice->ballot.get() : nullptr,
                             choice ? choice->coarse.get() : nullptr}) {
        if (each != nullptr) {
            matcher_.meet(*context, each->destinations, each->sources);
        }
    }
}

inline Operation::Part& Operation::describe(Part& part, int rank,
                                            const Payload& payload) const noexcept {
    part.context = context;
    part.rank = rank;
    part.tag = tag;
    part.payload = payload;
    part.blocking = blocking;
    part.task = nullptr;
    part.absorber = nullptr;
    return part;
}

Operation::Part& Operation::adopt(Part& part) noexcept {
    part.task = this;
    part.step = next_;
    (next_->action == Action::copy ? copies_ : messages_).push(part);
    return part;
}

/// A peer passes on its failure by a message of the wrong size.
inline void Operation::check(const Part& part) noexcept {
    const bool is_spoilt =
        !part.is_send &&
        (part.payload.size == 0 ? part.outcome == Outcome::truncated
                                : part.status.size == 0 && part.outcome == Outcome::done);
    note(is_spoilt ? Outcome::failed : part.outcome);
    if (!part.is_send && part.status.size != part.payload.size && running_->needs_exact_sizes)
        [[unlikely]] {
        note(Outcome::truncated);
    }
}

void Operation::take_back(Part& part) noexcept {
    static_cast<Link<1>&>(part).unlink();
    receives_ -= part.step->action == Action::copy || part.is_send ? 0 : 1;
    check(part);
    parts_.give(part);
}

/// An operation that has failed still takes all of its steps, or the ranks that depend on it would
/// wait for ever. It spoils each message that it sends, and so they fail too: one that should have
/// data has none, and one that should have none has a byte.
void Operation::send_any(const Step& step, int rank) noexcept {
    static std::byte filler{};
    const Payload payload = outcome == Outcome::done ? payload_at(step.place, step.size)
                                                     : Payload{&filler, step.size == 0 ? 1U : 0U};
    if (payload.device != nullptr ||
        !matcher_.send_now_locked(*context, rank, tag, payload,
                                  {.is_exchange = running_->sends_whole,
                                   .may_end_unmatched = true,
                                   .has_one_destination = running_->destinations.size() == 1}))
        [[unlikely]] {
        meet();
        matcher_.start_send(adopt(describe(parts_.take(), rank, payload)));
    }
}

inline void Operation::send(const Step& step) noexcept {
    const bool is_shared = step.repeats > 0 && step.size >= shortest_shared;
    matching::Endpoint* to = context->destinations.find(step.peer);
    if (to == nullptr || step.size > matching::short_message || is_shared ||
        !is_plain(step.place) ||
        !matcher_.send_short_locked(*to, *context, tag, {address_of(step.place), step.size})) {
        is_shared ? send_to_many(step) : send_any(step, step.peer);
    } else if (is_first_destination(step.peer)) {
        likely_line = step.size <= Port::longest ? to->peer.port.next_line() : nullptr;
    }
}

void Operation::send_to_many(const Step& step) noexcept {
    readers_.clear();
    for (const Step& repeat : std::span(&step, step.repeats + 1U)) {
        readers_.push_back(repeat.peer);
    }
    if (outcome == Outcome::done && operands[step.place.operand].device == nullptr) {
        matcher_.share(*context, readers_, tag, payload_at(step.place, step.size));
    }
    for (const int rank : readers_) {
        send_any(step, rank);
    }
    next_ += step.repeats;
}

/// The request is given to the task only if it does not end at once, so a message that comes in
/// time costs no round of progress.
void Operation::post(const Step& step, Place place, Absorber* absorber) noexcept {
    Part& part = *(spare_receive_ != nullptr ? spare_receive_ : spare_receive_ = &parts_.take());
    describe(part, step.peer, payload_at(place, step.size)).absorber = absorber;
    if (context->sources.find(step.peer) == nullptr) [[unlikely]] {
        meet();
    }
    const bool is_on_device = part.payload.device != nullptr;
    if (!is_on_device) [[likely]] {
        matcher_.start_receive(part);
        if (part.is_over || (is_starting_ && receives_ == 0 && matcher_.poll(part, blocking)))
            [[likely]] {
            check(part);
            return;
        }
    }
    spare_receive_ = nullptr;
    ++receives_;
    adopt(part);
    if (is_on_device) {  // only now, as a request that has no task would wait for later kernels
        expect_term(step, part.payload);
        matcher_.start_receive(part);
    }
}

inline bool Operation::receive_now(const Step& step) noexcept {
    const auto take = [&](matching::MatchTag /*tag*/, Bytes data) __attribute__((always_inline)) {
        if (data.size() != step.size) {
            return false;
        }
        if (step.action == Action::receive) {
            copy_bytes(address_of(step.place), data);
        } else if (step.size > 0) {
            combine(data.data(), address_of(step.place), step.size);
        }
        return true;
    };
    return is_starting_ && is_plain(step.place) &&
           (step.action == Action::receive || may_absorb()) &&
           matcher_.receive_now(*context, {step.peer, tag}, {address_of(step.place), step.size},
                                blocking, is_first_destination(step.peer), take);
}

void Operation::combine_in_mode(const std::byte* in, std::byte* in_out, std::size_t size) noexcept {
    if (!float_mode_) [[likely]] {
        combine(in, in_out, size);
    } else {
        const InFloatMode mode(*float_mode_);
        combine(in, in_out, size);
    }
}

void Operation::absorb(std::size_t offset, Bytes data) noexcept {
    assert(is_absorbing_);
    has_absorbed_ = true;
    combine_in_mode(data.data(), address_of(next_->place) + offset, data.size());
}

/// The program's code may call MPI, or wait for a lock of its own, as Python's operations do.
void Operation::run_programs_code() noexcept {
    {
        const Lock::Dropped dropped(matcher_.transport().lock());
        combine_in_mode(address_of(next_->source), address_of(next_->place), next_->size);
    }
    is_with_program_ = false;
}

void Operation::on_handover(Completion& handover) noexcept {
    Operation& self = *static_cast<Handover&>(handover).operation;
    self.run_programs_code();
    ++self.next_;
    self.advance();
}

bool Operation::reduce_with_care(const Step& step) noexcept {
    if (is_voting()) {
        *address_of(step.place) &= *address_of(step.source);
    } else if (outcome != Outcome::done || step.size == 0) {
        return true;
    } else if (host_scratch_) {
        work_on_device(step);
    } else if (arithmetic != Arithmetic::programs) {
        combine_in_mode(address_of(step.source), address_of(step.place), step.size);
    } else {
        is_with_program_ = true;
        is_starting_ ? run_programs_code() : matcher_.transport().complete(handover_);
    }
    return !is_with_program_;
}

inline bool Operation::reduce(const Step& step) noexcept {
    if (choice || arithmetic == Arithmetic::programs || outcome != Outcome::done || step.size == 0)
        [[unlikely]] {
        return reduce_with_care(step);
    }
    combine_in_mode(address_of(step.source), address_of(step.place), step.size);
    return true;
}

bool Operation::receive_and_reduce(const Step& step) noexcept {
    if (!std::exchange(is_absorbing_, true)) {
        has_absorbed_ = false;
        post(step, step.source, may_absorb() ? this : nullptr);
    }
    reap();
    if (!messages_.empty() && messages_.back()->step == &step) {
        return false;
    }
    is_absorbing_ = false;
    return has_absorbed_ || reduce(step);
}

bool Operation::copy(const Step& step) noexcept {
    const Payload& to = operands[step.place.operand];
    const Payload& from = operands[step.source.operand];
    if (outcome != Outcome::done) [[unlikely]] {
        copied_ = 0;
    } else if (to.device != nullptr || from.device != nullptr) [[unlikely]] {
        copy_with_device(step);
    } else if (step.repeats > 0) [[unlikely]] {
        for (std::size_t row = 0; row <= step.repeats; ++row) {
            copy_bytes(address_of(step.place) + row * step.pitch,
                       {address_of(step.source) + row * step.source_pitch, step.size});
        }
    } else {
        const std::size_t size = std::min(bytes_in_a_turn, step.size - copied_);
        to.part(step.place.offset + copied_, size)
            .copy_from(from.part(step.source.offset + copied_, size));
        copied_ = copied_ + size < step.size ? copied_ + size : 0;
    }
    return copied_ == 0;
}

void Operation::copy_with_device(const Step& step) noexcept {
    assert(step.repeats == 0);
    if (host_scratch_) {
        work_on_device(step);
        return;
    }
    matcher_.start_receive(
        adopt(describe(parts_.take(), context->my_rank, payload_at(step.place, step.size))));
    matcher_.start_send(
        adopt(describe(parts_.take(), context->my_rank, payload_at(step.source, step.size))));
}

inline bool Operation::take(const Step& step, std::size_t& worked) noexcept {
    switch (step.action) {
        case Action::send:
            send(step);
            worked += std::min(step.size, bytes_in_a_turn / 8);
            return true;
        case Action::receive:
            if (!receive_now(step)) {
                post(step, step.place, nullptr);
            }
            return true;
        case Action::absorb:
            worked += step.size;
            return receive_now(step) || receive_and_reduce(step);
        case Action::copy:
            worked += std::min(step.size, bytes_in_a_turn) * (step.repeats + 1U);
            if (step.size > bytes_in_a_turn || step.repeats > 0 || !is_plain(step.place) ||
                !is_plain(step.source)) {
                return copy(step);
            }
            copy_bytes(address_of(step.place), {address_of(step.source), step.size});
            return true;
        case Action::reduce:
            worked += step.size;
            return reduce(step);
        default:
            reap();
            return (messages_.empty() || messages_.front()->step >= &step - step.size) &&
                   (step.action == Action::wait || copies_.empty());
    }
}

bool Operation::run_plan() noexcept {
    const std::size_t turn =
        blocking && !matcher_.is_threaded() ? bytes_in_a_long_turn : bytes_in_a_turn;
    const Step* const end = running_->steps.data() + running_->steps.size();
    for (std::size_t worked = 0; next_ != end;) {
        const Action action = next_->action;
        // A turn does not end just before a receive is posted. Its message would be taken from the
        // ring in the meantime, and copied twice.
        if (worked >= turn && (action == Action::copy || action >= Action::wait) &&
            (next_ + 1 == end || next_[1].action != Action::absorb || worked >= 2 * turn))
            [[unlikely]] {
            matcher_.resume(*this);
            return false;
        }
        // A plan takes a copy or a reduction to have ended before its next step. Those on a device
        // follow each other by themselves.
        if (device_steps_ > 0 && action != Action::copy && action != Action::reduce) [[unlikely]] {
            return false;
        }
        if (take(*next_, worked)) [[likely]] {
            ++next_;
        } else if (action != Action::copy) {
            return false;
        }
    }
    reap();
    return messages_.empty() && copies_.empty() && device_steps_ == 0;
}

inline bool Operation::run() noexcept {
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
        if (host_scratch_) [[unlikely]] {
            reduce_from_peers();
        }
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

bool Operation::start() noexcept {
    assert(messages_.empty() && copies_.empty() && !operands.empty());
    outcome = is_mismatched ? Outcome::truncated : Outcome::done;
    has_met_ = false;
    float_mode_.reset();
    choice ? start_ballot() : use(*plan);
    if (has_device_operands) [[unlikely]] {
        follow_kernels();
    }
    is_starting_ = true;
    const bool has_ended = run();
    if (!has_ended) {
        float_mode_ = InFloatMode::current();
        meet();
        if (!blocking) {
            matcher_.transport().services().alarm.set();
        }
    }
    is_starting_ = false;
    if (outcome != Outcome::done) [[unlikely]] {
        matcher_.transport().run_completions();  // which tells the user why
    }
    return has_ended;
}

void Operation::start_from_progress(FloatMode mode) noexcept {
    assert(notify == nullptr && !choice && !has_device_operands);
    has_met_ = true;
    float_mode_ = mode;
    use(*plan);
    matcher_.resume(*this);
}

bool Operation::advance() noexcept {
    if (is_with_program_) {
        return false;
    }
    if (is_starting_) {  // on another thread, which has dropped the lock
        matcher_.resume(*this);
        return false;
    }
    is_over = run();
    if (is_over && notify != nullptr) {
        matcher_.transport().complete(*this);
    }
    return !follows_kernels_ && !(is_voting() && is_linked());
}

}  // namespace vrdma::coll
