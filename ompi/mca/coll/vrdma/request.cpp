#include "ompi/mca/coll/vrdma/request.hpp"

#include <climits>

#include "ompi/mca/coll/vrdma/device_reductions.hpp"
#include "ompi/mca/pml/vrdma/request.hpp"
#include "ompi/mca/pml/vrdma/waits.hpp"

namespace vrdma::coll {
namespace {

// The most scratch memory and plans that spare requests may keep in all. Fresh pages would cost a
// long operation more than its messages do.
constexpr std::size_t most_kept = std::size_t{64} << 20U;
constexpr std::size_t most_spares = 128;
// The most that each request may have which is kept for a repeat of its call.
constexpr std::size_t most_kept_for_repeat = std::size_t{128} << 10U;

// From this size on, a reduction's ballot takes next to none of its time.
constexpr std::size_t long_reduction = std::size_t{512} << 10U;

Lock& lock() {
    return pml::matcher->transport().lock();
}

}  // namespace

Request::Request() : ompi::CollectiveRequest{}, Operation(*pml::matcher) {
    OBJ_CONSTRUCT(static_cast<ompi_request_t*>(this), ompi_request_t);  // NOLINT: Open MPI's macro
    req_type = OMPI_REQUEST_COLL;
    req_start = restart;
    req_cancel = [](ompi_request_t*, int) -> int { return MPI_ERR_REQUEST; };
    notify = [](Completion& completion) noexcept {
        const Lock::Dropped dropped(lock());
        static_cast<Request&>(completion).finish();
    };
    pml::part_of_collective = [](ompi_request_t& request) {
        return request.req_start == restart ? static_cast<Request&>(request).blocked_on() : nullptr;
    };
}

Request::~Request() {
    OBJ_DESTRUCT(static_cast<ompi_request_t*>(this));  // NOLINT: Open MPI's macro
}

Request* Request::take_spare() noexcept {
    const std::scoped_lock guard(lock());
    if (spares_ == nullptr) [[unlikely]] {
        return new Request;  // NOLINT(bugprone-unhandled-exception-at-new): as on all the data path
    }
    --spare_count_;
    kept_bytes_ -= spares_->footprint();
    return std::exchange(spares_, spares_->next_spare_);
}

void Request::retire() noexcept {
    const std::size_t needed = plan->scratch_size + plan->steps.size() * sizeof(Step);
    if (!signature_ || !is_repeatable_ || tag == 0 || !is_direct() ||
        outcome != matching::Outcome::done || needed > most_kept_for_repeat / 4) {
        recycle();
    } else if (footprint() > most_kept_for_repeat) {
        shed_memory();  // which earlier operations have left, so that the next call can keep it
        recycle();
    } else {
        const std::scoped_lock guard(lock());
        if (Request* old = std::exchange(repeatable_.at(signature_->hash(repeatable_bits)), this)) {
            old->recycle();
        }
    }
}

void Request::recycle() noexcept {
    if (!has_plain_operands || !sizes.empty()) [[unlikely]] {
        has_plain_operands = true;
        leased_.clear();
        sizes.clear();
        operands.resize(1);
        operands.resize(output.operand + 1);
    }
    const std::scoped_lock guard(lock());
    if (spare_count_ == most_spares || kept_bytes_ + footprint() > most_kept) [[unlikely]] {
        trim_spares();
    }
    ++spare_count_;
    kept_bytes_ += footprint();
    next_spare_ = std::exchange(spares_, this);
}

void Request::trim_spares() noexcept {
    if (spare_count_ == most_spares) {
        // Delete another spare, and not this one: MPI's bindings may still look at it after they
        // have freed it.
        --spare_count_;
        kept_bytes_ -= spares_->footprint();
        delete std::exchange(spares_, spares_->next_spare_);
    }
    if (kept_bytes_ + footprint() > most_kept) {
        shed_memory();
    }
}

void Request::shed_memory() noexcept {
    free_scratch();
    plans_ = {};
    plans_bytes_ = 0;
}

void Request::free_spares() noexcept {
    for (Request*& request : repeatable_) {
        delete std::exchange(request, nullptr);
    }
    while (spares_ != nullptr) {
        delete std::exchange(spares_, spares_->next_spare_);
    }
    kept_bytes_ = spare_count_ = 0;
}

bool Request::lease_operand(Place place, const pml::Buffer& buffer, Use use) noexcept {
    is_repeatable_ = false;
    operands.resize(std::max<std::size_t>(operands.size(), place.operand + 1));
    if (buffer.size() == 0) {
        operands[place.operand] = {};
        return true;
    }
    if (buffer.is_plain()) {
        const MemoryChecker& checker = MemoryChecker::get();
        use == Use::read ? checker.check_read(buffer.bytes()) : checker.check_write(buffer.bytes());
        operands[place.operand] = buffer.host_payload();
    } else {
        has_plain_operands = false;
        open(leased_.emplace_back(Leased{place.operand, buffer, use}));
    }
    return operands[place.operand].device == nullptr;
}

void Request::open(Leased& leased) noexcept {
    operands[leased.operand] = leased.lease.open(leased.buffer, leased.use != Use::written);
}

int Request::close_operands() noexcept {
    for (Leased& leased : leased_) {
        const bool has_data = leased.use != Use::read && outcome == matching::Outcome::done;
        leased.lease.close(leased.buffer, has_data ? leased.buffer.size() : 0);
    }
    return outcome == matching::Outcome::done ? OMPI_SUCCESS : pml::error_of(outcome);
}

void Request::combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept {
    ompi::mca_coll_base_reduce_local(in, in_out, static_cast<ompi::Count>(size / shape.element),
                                     type_, op_, nullptr);
}

inline void Request::prepare(Series series) noexcept {
    context = &pml::context_of(module_->comm);
    blocking = series == Series::blocking;
    call_ = call_of(shape.kind, reduces(shape.kind) ? ompi::place_of(op_) : 0, shape.root);
    // If no rank has data, MPI's bindings do not pass the call on where its count is 0.
    const bool has_data =
        shape.kind == Kind::barrier || shape.size > 0 ||
        (shape.kind == Kind::alltoall ? !sizes.empty()
                                      : std::ranges::any_of(sizes, std::identity{}));
    if (series != Series::creation) {
        tag = has_data ? module_->ledger->enter(series, call_) : 0;
    }
    const std::uint64_t topology = module_->topology->serial();
    const std::uint64_t mixed =
        ((shape.size * 8 + static_cast<std::uint64_t>(shape.kind)) ^ topology << 40U) *
        0x9e3779b97f4a7c15U;
    KeptPlan& kept = plans_.at(((mixed >> 32U) + shape.root) % plans_.size());
    if (kept.topology != topology || kept.shape != shape || !sizes.empty()) {
        replan(kept);
    }
    plan = &kept.plan;
    choice = nullptr;
    if (shape.kind == Kind::reduce_scatter ||
        (shape.size >= long_reduction &&
         (shape.kind == Kind::reduce || shape.kind == Kind::allreduce))) {
        prepare_choice();
    }
}

void Request::prepare_choice() noexcept {
    const Payload& in = operands[(shape.in_place ? output : input).operand];
    const Payload& out = operands[output.operand];
    if (in.size < long_reduction) {
        return;
    }
    choice = &choice_;
    const Topology& topology = *module_->topology;
    make_ballot(choice_.ballot, topology);
    const bool is_aligned =
        (to_wire(in.base) | (out.size > 0 ? to_wire(out.base) : 0)) % shape.element == 0;
    const bool suits =
        in.device != nullptr && (out.size == 0 || out.device == in.device) && is_aligned;
    choice_.reduction = suits ? device_reduction(op_, *type_) : std::nullopt;
    if (choice_.reduction) {
        choice_.device = in.device;
        Shape coarse = shape;
        coarse.is_coarse = true;
        make_plan(choice_.staged, topology, coarse, sizes);
        coarse.stages_input = coarse.stages_output = false;
        make_plan(choice_.on_device, topology, coarse, sizes);
    }
}

void Request::replan(KeptPlan& kept) noexcept {
    plans_bytes_ -= kept.plan.steps.capacity() * sizeof(Step);
    make_plan(kept.plan, *module_->topology, shape, sizes);
    plans_bytes_ += kept.plan.steps.capacity() * sizeof(Step);
    kept.topology = sizes.empty() ? module_->topology->serial() : 0;
    kept.shape = shape;
}

int Request::run() noexcept {
    prepare(Series::blocking);
    rewind();
    return run_to_end();
}

int Request::run_to_end() noexcept {
    req_complete = REQUEST_PENDING;
    req_complete_cb = nullptr;
    req_mpi_object.comm = module_->comm;
    int error = OMPI_SUCCESS;
    if (go_on()) {
        error = close_operands();
        pml::progress_now_and_then();
    } else {
        pml::await(*this);
        error = req_status.MPI_ERROR;
    }
    retire();
    return error;
}

void Request::hand_out(bool is_persistent) noexcept {
    OMPI_REQUEST_INIT(this, is_persistent);  // NOLINT: Open MPI's macro
    req_status = ompi_status_empty;
    req_mpi_object.comm = module_->comm;
    ompi::retain(module_->comm);
    req_free = [](ompi_request_t** handle) -> int {
        auto& self = static_cast<Request&>(**handle);
        if (!REQUEST_COMPLETE(&self)) {  // NOLINT
            return MPI_ERR_REQUEST;
        }
        *handle = &ompi_request_null.request;
        if (self.req_persistent) {
            for (Leased& leased : self.leased_) {
                ompi::release(leased.buffer.type);
            }
        }
        OMPI_REQUEST_FINI(&self);  // NOLINT
        ompi_communicator_t* comm = self.req_mpi_object.comm;
        self.recycle();
        ompi::release(comm);
        return OMPI_SUCCESS;
    };
}

void Request::launch() noexcept {
    req_state = OMPI_REQUEST_ACTIVE;
    req_complete = REQUEST_PENDING;
    req_status.MPI_ERROR = MPI_SUCCESS;
    rewind();
    if (go_on()) {
        finish();
    }
}

void Request::finish() noexcept {
    req_status.MPI_ERROR = close_operands();
    ompi_request_complete(this, true);  // after which another thread may free it
}

int Request::start(ompi_request_t** handle, std::optional<std::uint32_t> creation) noexcept {
    prepare(creation ? Series::creation : Series::nonblocking);
    if (creation) {
        tag = Ledger::tag_of(Series::creation, *creation, call_);
    }
    hand_out(false);
    *handle = this;
    launch();
    return OMPI_SUCCESS;
}

int Request::persist(ompi_request_t** handle) noexcept {
    prepare(Series::persistent);
    for (Leased& leased : leased_) {
        ompi::retain(leased.buffer.type);
        leased.lease.close(leased.buffer, 0);
    }
    hand_out(true);
    *handle = this;
    return OMPI_SUCCESS;
}

int Request::restart(std::size_t count, ompi_request_t** requests) noexcept {
    for (ompi_request_t* request : std::span(requests, count)) {
        auto& self = static_cast<Request&>(*request);
        for (Leased& leased : self.leased_) {
            self.open(leased);
        }
        self.launch();
    }
    return OMPI_SUCCESS;
}

}  // namespace vrdma::coll
