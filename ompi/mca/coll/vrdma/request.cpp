#include "ompi/mca/coll/vrdma/request.hpp"

#include <climits>

#include "ompi/mca/coll/vrdma/device_reductions.hpp"
#include "ompi/mca/coll/vrdma/plan_cache.hpp"
#include "ompi/mca/pml/vrdma/request.hpp"
#include "ompi/mca/pml/vrdma/waits.hpp"

namespace vrdma::coll {
namespace {

// The most scratch memory that spare requests may keep in all. Fresh pages would cost a long
// operation more than its messages do.
constexpr std::size_t most_kept = std::size_t{64} << 20U;
constexpr std::size_t most_spares = 128;

PlanCache& plans = *new PlanCache;  // NOLINT(cert-err58-cpp): never destroyed, as a program may
                                    // exit while it is in use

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

Request* Request::lock_and_take_spare() noexcept {
    const std::scoped_lock guard(lock());
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): as on all the data path
    return spares_ != nullptr ? take_spare() : new Request;
}

inline void Request::recycle() noexcept {
    plan = {};
    if (shape.is_uneven) {
        lists.sizes.clear();
        lists.peers.clear();
        lists.first_source = 0;
        operands.erase(operands.begin() + output.operand + 1, operands.end());
    }
    if (!leased_.empty() || choice || spare_count_ == most_spares ||
        kept_bytes_ + operands.front().size > most_kept) [[unlikely]] {
        trim();
    }
    ++spare_count_;
    kept_bytes_ += operands.front().size;
    next_spare_ = std::exchange(spares_, this);
}

void Request::trim() noexcept {
    has_device_operands = false;
    leased_.clear();
    choice.reset();
    operands[input.operand] = operands[output.operand] = {};

    if (spare_count_ == most_spares) {
        // Delete another spare, and not this one: MPI's bindings may still look at it after they
        // have freed it.
        --spare_count_;
        kept_bytes_ -= spares_->operands.front().size;
        delete std::exchange(spares_, spares_->next_spare_);
    }
    if (kept_bytes_ + operands.front().size > most_kept) {
        free_scratch();
    }
}

void Request::free_spares() noexcept {
    while (spares_ != nullptr) {
        delete std::exchange(spares_, spares_->next_spare_);
    }
    kept_bytes_ = spare_count_ = 0;
    plans.clear();
}

void Request::lease_operand(Place place, const pml::Buffer& buffer, Use use) noexcept {
    Payload& operand = operands[place.operand];
    if (buffer.size() == 0) {
        operand = {};
    } else if (buffer.is_plain()) {
        const MemoryChecker& checker = MemoryChecker::get();
        use == Use::read ? checker.check_read(buffer.bytes()) : checker.check_write(buffer.bytes());
        operand = buffer.host_payload();
    } else {
        open(leased_.emplace_back(Leased{place.operand, buffer, use}));
        has_device_operands = has_device_operands || operand.device != nullptr;
        Storage& storage = shape.storage_of(place.operand);
        storage = std::max(storage, operand.device != nullptr ? Storage::device : Storage::gaps);
    }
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

inline void Request::prepare(Series series, std::uint32_t creation) noexcept {
    const Topology& topology = *module_->topology;
    context = &pml::context_of(module_->comm);
    blocking = series == Series::blocking;
    const std::uint32_t call =
        call_of(shape.kind, reduces(shape.kind) ? reducer_.place : 0, shape.root);
    // If no rank has data, MPI's bindings may not pass the call on, and so it has no number.
    const bool has_data = shape.size > 0 || shape.kind == Kind::barrier ||
                          (shape.is_uneven && shape.kind >= Kind::alltoall) ||
                          std::ranges::any_of(lists.sizes, std::identity{});
    if (series == Series::unlisted || (blocking && shape.kind == Kind::neighbours)) {
        tag = Ledger::tag_of(Series::unlisted, creation, call);
    } else {
        tag = has_data ? module_->ledger->enter(series, call) : 0;
    }
    plan = plans.find(topology, shape, lists);
    if (topology.may_be_on_gpus() && needs_ballot(topology, shape, lists)) [[unlikely]] {
        prepare_choice();
    }
}

void Request::prepare_choice() noexcept {
    const Topology& topology = *module_->topology;
    choice = {plans.find(topology, {.kind = Kind::barrier, .size = 1}, {})};
    cuda_reg::GpuContext* device = nullptr;
    for (const Payload& operand : std::span(operands).subspan(1)) {
        if (operand.size == 0) {
            continue;
        }
        const bool suits_kernel = operand.layout == nullptr &&
                                  to_wire(operand.base) % shape.element == 0 &&
                                  (device == nullptr || device == operand.device);
        if (operand.device == nullptr || (reduces(shape.kind) && !suits_kernel)) {
            return;
        }
        device = operand.device;
    }
    Shape coarse = shape;
    coarse.is_coarse = true;
    if (!reduces(shape.kind)) {
        choice->coarse = plans.find(topology, coarse, lists);
    } else if (const auto reduction = ompi::is_predefined(reducer_.op, *reducer_.type)
                                          ? device_reduction(reducer_.op, *reducer_.type)
                                          : std::nullopt) {
        choice->coarse = plans.find(topology, coarse, lists);
        coarse.storages = {};
        choice->on_device = plans.find(topology, coarse, lists);
        choice->reduction = *reduction;
        choice->device = device;
    }
}

int Request::run() noexcept {
    req_complete = REQUEST_PENDING;
    req_complete_cb = nullptr;
    req_mpi_object.comm = module_->comm;
    int error = OMPI_SUCCESS;
    {
        const std::scoped_lock guard(lock());
        prepare(Series::blocking);
        const bool has_ended = Operation::start();
        if (!has_ended || !leased_.empty() || outcome != matching::Outcome::done) [[unlikely]] {
            const Lock::Dropped dropped(lock());
            has_ended ? finish() : pml::await(*this);
            error = req_status.MPI_ERROR;
        }
        recycle();
    }
    pml::progress_now_and_then();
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
        {
            const std::scoped_lock guard(lock());
            self.recycle();
        }
        ompi::release(comm);
        return OMPI_SUCCESS;
    };
}

void Request::launch() noexcept {
    req_state = OMPI_REQUEST_ACTIVE;
    req_complete = REQUEST_PENDING;
    req_status.MPI_ERROR = MPI_SUCCESS;
    std::unique_lock guard(lock());
    if (Operation::start()) {
        guard.unlock();
        finish();
    }
}

void Request::finish() noexcept {
    req_status.MPI_ERROR = close_operands();
    ompi_request_complete(this, true);  // after which another thread may free it
}

int Request::start(ompi_request_t** handle, std::optional<std::uint32_t> creation) noexcept {
    {
        const std::scoped_lock guard(lock());
        prepare(creation ? Series::unlisted : Series::nonblocking, creation.value_or(0));
    }
    hand_out(false);
    *handle = this;
    launch();
    return OMPI_SUCCESS;
}

int Request::persist(ompi_request_t** handle) noexcept {
    {
        const std::scoped_lock guard(lock());
        prepare(Series::persistent);
    }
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
