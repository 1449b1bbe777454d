// The module's puts, gets and accumulates, with requests and without.
#include "ompi/mca/osc/vrdma/at_once.hpp"
#include "ompi/mca/osc/vrdma/module.hpp"
#include "ompi/mca/osc/vrdma/reductions.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::osc {
namespace {

using windows::Operation;
namespace effect = windows::effect;

/// The program and the operation each hold a reference to it, and the last to let go frees it.
class Request final : public ompi_request_t {
  public:
    explicit Request(ompi_win_t* win) : ompi_request_t{} {
        OBJ_CONSTRUCT(static_cast<ompi_request_t*>(this),
                      ompi_request_t);   // NOLINT: Open MPI's macro
        OMPI_REQUEST_INIT(this, false);  // NOLINT
        req_type = OMPI_REQUEST_WIN;
        req_state = OMPI_REQUEST_ACTIVE;
        req_status = ompi_status_empty;
        req_mpi_object.win = win;
        req_cancel = [](ompi_request_t*, int) -> int { return MPI_ERR_REQUEST; };
        req_free = [](ompi_request_t** handle) -> int {
            static_cast<Request*>(std::exchange(*handle, &ompi_request_null.request))->release();
            return OMPI_SUCCESS;
        };
    }

    /// The program gets the null request if the operation has not started.
    void hand_out(ompi_request_t** handle, bool has_started) noexcept {
        *handle = this;
        if (!has_started) {
            req_free(handle);
        }
    }

    void complete(int error) noexcept {
        req_status.MPI_ERROR = error;
        ompi_request_complete(this, true);
        release();
    }

  private:
    void release() noexcept {
        if (--holders_ == 0) {
            OMPI_REQUEST_FINI(this);                           // NOLINT: Open MPI's macro
            OBJ_DESTRUCT(static_cast<ompi_request_t*>(this));  // NOLINT
            delete this;
        }
    }

    std::atomic<int> holders_ = 2;
};

/// One call's buffers. Those that it does not have are empty.
struct Call {
    Buffer origin;
    Buffer result;
    Buffer target;  // with a null base
    std::uint8_t effect;
    Type element = nullptr;  // null unless it is atomic
};

Buffer no_buffer() {
    return {nullptr, 0, &ompi_mpi_byte.dt};
}

/// Keeps the buffers and the datatypes usable until the end of an operation.
class Leases final : public Operation::Attachment {
  public:
    Leases(const Call& call, Request* request) : call_(call), request_(request) {
        ompi::retain(call.target.type);
        origin = call.origin.size() > 0 ? origin_lease_.open(call.origin, true) : Payload{};
        result = call.result.size() > 0 ? result_lease_.open(call.result, false) : Payload{};
    }

    void finish(windows::Error error) noexcept override {
        if (origin_lease_.is_open()) {
            origin_lease_.close(call_.origin, 0);
        }
        if (result_lease_.is_open()) {
            result_lease_.close(call_.result,
                                error == windows::Error::none
                                    ? std::min(call_.target.size(), call_.result.size())
                                    : 0);
        }
        ompi::release(call_.target.type);
        if (request_ != nullptr) {
            request_->complete(code_of(error));
        }
    }

    Payload origin;
    Payload result;

  private:
    Call call_;
    Request* request_;
    pml::Lease origin_lease_;
    pml::Lease result_lease_;
};

/// The target's side of an operation of so many bytes.
[[gnu::always_inline]] inline void aim(Operation& operation, const Buffer& target,
                                       std::ptrdiff_t displacement, std::size_t size,
                                       const Layout* layout) {
    const opal_datatype_t& type = target.type->super;
    operation.size = size;
    operation.displacement = displacement;
    operation.layout = layout;
    const std::int64_t to_last =
        (static_cast<std::int64_t>(target.count) - 1) * (type.ub - type.lb);
    operation.low = type.true_lb + (layout != nullptr ? std::min<std::int64_t>(to_last, 0) : 0);
    operation.high = layout != nullptr ? type.true_ub + std::max<std::int64_t>(to_last, 0)
                                       : type.true_lb + static_cast<std::int64_t>(size);
}

[[gnu::always_inline]] inline void set_effect(Operation& operation, const Call& call) {
    operation.effect = call.effect;
    operation.type = call.element != nullptr ? call.element->id : 0;
    operation.element = call.element != nullptr ? call.element->super.size : 0;
    if (call.effect >= effect::first_reduction) {
        operation.mode = InFloatMode::current();
    }
}

/// With a null `handle` there is no request. Each caller has its own copy of this function, from
/// which the compiler drops the buffers that the call lacks.
[[gnu::always_inline]] inline int start(const Call& call, int rank, std::ptrdiff_t displacement,
                                        ompi_win_t* win, ompi_request_t** handle) {
    // As with a message, the side that is read may be shorter than the side that is written.
    const std::size_t size = call.effect != effect::none ? call.origin.size() : call.target.size();
    const bool fetches = call.result.base != nullptr || call.result.count > 0;
    if (size > call.target.size() || (fetches && size > call.result.size())) {
        return MPI_ERR_TRUNCATE;
    }
    pml::progress_now_and_then();
    const Layout* layout = call.target.has_gaps() ? &pml::layout_of(*call.target.type) : nullptr;
    Request* request = handle != nullptr ? new Request(win) : nullptr;
    std::unique_ptr<Leases> leases;
    if (request != nullptr || layout != nullptr || !call.origin.is_plain() ||
        (fetches && !call.result.is_plain())) {
        leases = std::make_unique<Leases>(call, request);
    }
    const windows::Error error = engine->start(
        *Module::of(win).window, rank,
        call.origin.size(), [&](Operation & operation) __attribute__((always_inline)) {
            if (call.effect != effect::none) {
                operation.origin = leases ? leases->origin : call.origin.host_payload();
            }
            if (fetches) {
                operation.result =
                    (leases ? leases->result : call.result.host_payload()).part(0, size);
            }
            set_effect(operation, call);
            aim(operation, call.target, displacement, size, layout);
            operation.attachment = std::move(leases);
        });
    if (request != nullptr) {
        request->hand_out(handle, error == windows::Error::none);
    }
    return code_of(error);
}

[[gnu::noinline]] int rput(const void* origin, ompi::Count origin_count, Type origin_type, int rank,
                           std::ptrdiff_t displacement, ompi::Count count, Type type,
                           ompi_win_t* win, ompi_request_t** handle) noexcept {
    return start({buffer_of(origin, origin_count, origin_type), no_buffer(),
                  buffer_of(nullptr, count, type), effect::replace},
                 rank, displacement, win, handle);
}

[[gnu::noinline]] int rget(void* result, ompi::Count result_count, Type result_type, int rank,
                           std::ptrdiff_t displacement, ompi::Count count, Type type,
                           ompi_win_t* win, ompi_request_t** handle) noexcept {
    const Buffer into = buffer_of(result, result_count, result_type);
    // MPI's bindings take a get into no bytes for one of none.
    return start(
        {no_buffer(), into, buffer_of(nullptr, into.size() > 0 ? count : 0, type), effect::none},
        rank, displacement, win, handle);
}

[[gnu::noinline]] int rget_accumulate(const void* origin, ompi::Count origin_count,
                                      Type origin_type, void* result, ompi::Count result_count,
                                      Type result_type, int rank, std::ptrdiff_t displacement,
                                      ompi::Count count, Type type, ompi_op_t* op, ompi_win_t* win,
                                      ompi_request_t** handle) noexcept {
    const std::optional<std::uint8_t> its_effect = effect_of(op);
    const Buffer target = buffer_of(nullptr, count, type);
    Type element = target.size() > 0 ? element_of(type) : &ompi_mpi_byte.dt;
    if (!its_effect || element == nullptr) {
        return its_effect ? MPI_ERR_TYPE : MPI_ERR_OP;
    }
    if (*its_effect >= effect::first_reduction && target.size() > 0 &&
        !ompi::can_reduce(op, *element)) {
        return MPI_ERR_OP;
    }
    return start(
        {*its_effect != effect::none ? buffer_of(origin, origin_count, origin_type) : no_buffer(),
         buffer_of(result, result_count, result_type), target, *its_effect, element},
        rank, displacement, win, handle);
}

[[gnu::noinline]] int raccumulate(const void* origin, ompi::Count origin_count, Type origin_type,
                                  int rank, std::ptrdiff_t displacement, ompi::Count count,
                                  Type type, ompi_op_t* op, ompi_win_t* win,
                                  ompi_request_t** handle) noexcept {
    return rget_accumulate(origin, origin_count, origin_type, nullptr, 0, &ompi_mpi_byte.dt, rank,
                           displacement, count, type, op, win, handle);
}

int fetch_and_op(const void* origin, void* result, Type type, int rank, std::ptrdiff_t displacement,
                 ompi_op_t* op, ompi_win_t* win) noexcept {
    return at_once::get_accumulate(origin, 1, type, result, 1, type, rank, displacement, 1, type,
                                   op, win)
               ? MPI_SUCCESS
               : rget_accumulate(origin, 1, type, result, 1, type, rank, displacement, 1, type, op,
                                 win, nullptr);
}

int compare_and_swap(const void* value, const void* expected, void* result, Type type, int rank,
                     std::ptrdiff_t displacement, ompi_win_t* win) noexcept {
    if (at_once::compare_and_swap(value, expected, result, type, rank, displacement, win)) {
        return MPI_SUCCESS;
    }
    const std::size_t size = type->super.size;
    const Call call{
        no_buffer(), {result, 1, type}, {nullptr, 1, type}, effect::compare_and_swap, type};
    decltype(Operation::operands) operands{};
    if (2 * size > operands.size() || call.target.has_gaps()) {
        return MPI_ERR_TYPE;
    }
    for (std::byte* next = operands.data(); const void* operand : {value, expected}) {
        const std::optional<Payload> memory = describe_memory(const_cast<void*>(operand), size);
        if (!memory) {
            return MPI_ERR_BUFFER;
        }
        pml::pack_now(*memory, std::exchange(next, next + size));
    }
    pml::progress_now_and_then();
    std::unique_ptr<Leases> leases =
        call.result.is_plain() ? nullptr : std::make_unique<Leases>(call, nullptr);
    return code_of(
        engine->start(*Module::of(win).window, rank, 2 * size, [&](Operation& operation) {
            operation.operands = operands;
            operation.origin = {operation.operands.data(), 2 * size};
            operation.result = leases ? leases->result : call.result.host_payload();
            operation.effect = call.effect;
            operation.element = size;
            aim(operation, call.target, displacement, size, nullptr);
            operation.attachment = std::move(leases);
        }));
}

/// The two forms of a call. Each `begin`s an Operation, unless the access `ends` at once.
template <auto ends, auto begin>
struct Forms;

template <typename... Arguments, bool (*ends)(Arguments...), auto begin>
struct Forms<ends, begin> {
    static int without_request(Arguments... arguments) noexcept {
        return ends(arguments...) ? MPI_SUCCESS : begin(arguments..., nullptr);
    }
    static int with_request(Arguments... arguments, ompi_request_t** handle) noexcept {
        if (!ends(arguments...)) {
            return begin(arguments..., handle);
        }
        *handle = &ompi_request_empty;
        return MPI_SUCCESS;
    }
};

}  // namespace

void prepare_accesses(ompi_osc_base_module_t& module) {
    using Put = Forms<at_once::put, rput>;
    using Get = Forms<at_once::get, rget>;
    using Accumulate = Forms<at_once::accumulate, raccumulate>;
    using GetAccumulate = Forms<at_once::get_accumulate, rget_accumulate>;
    module.osc_put = Put::without_request;
    module.osc_get = Get::without_request;
    module.osc_accumulate = Accumulate::without_request;
    module.osc_get_accumulate = GetAccumulate::without_request;
    module.osc_fetch_and_op = fetch_and_op;
    module.osc_compare_and_swap = compare_and_swap;
    module.osc_rput = Put::with_request;
    module.osc_rget = Get::with_request;
    module.osc_raccumulate = Accumulate::with_request;
    module.osc_rget_accumulate = GetAccumulate::with_request;
}

}  // namespace vrdma::osc
