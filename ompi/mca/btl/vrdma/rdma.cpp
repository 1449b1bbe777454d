// The module's memory registration, gets, puts and atomic operations.
#include "ompi/mca/btl/vrdma/module.hpp"

namespace vrdma::btl {
namespace {

using OmpiHandle = mca_btl_base_registration_handle_t;

Access access_for(std::uint32_t flags) {
    switch (flags & MCA_BTL_REG_FLAG_ACCESS_ANY) {
        case 0:
            return Access::local_read;
        case MCA_BTL_REG_FLAG_REMOTE_READ:
            return Access::remote_read;
        case MCA_BTL_REG_FLAG_REMOTE_WRITE:
            return Access::remote_write;
        case MCA_BTL_REG_FLAG_LOCAL_WRITE:
        // ob1 asks for this pair for the destination of a get, which no peer writes to.
        case MCA_BTL_REG_FLAG_LOCAL_WRITE | MCA_BTL_REG_FLAG_REMOTE_WRITE:
            return Access::local_write;
        default:
            return Access::all;
    }
}

OmpiHandle* register_mem(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
                         void* base, std::size_t size, std::uint32_t flags) noexcept {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Open MPI's macro
    Peer* peer =
        endpoint == MCA_BTL_ENDPOINT_ANY || endpoint == nullptr ? nullptr : &peer_of(endpoint);
    return reinterpret_cast<OmpiHandle*>(
        &runtime->for_btl.register_memory(peer, base, size, access_for(flags)));
}

int deregister_mem(mca_btl_base_module_t* /*module*/, OmpiHandle* handle) noexcept {
    runtime->for_btl.deregister_memory(*reinterpret_cast<Memory*>(handle));
    return OPAL_SUCCESS;
}

/// What all three kinds of operation are given.
struct Call {
    mca_btl_base_endpoint_t* endpoint;
    void* local;
    std::uint64_t remote;
    OmpiHandle* local_handle;
    OmpiHandle* remote_handle;
    mca_btl_base_rdma_completion_fn_t callback;
    void* context;
    void* argument;
};

Operation& operation_for(const Call& call, Direction direction, std::size_t size) {
    auto& operation = state->take<Operation>();
    operation.direction = direction;
    operation.local = static_cast<std::byte*>(call.local);
    operation.remote = call.remote;
    operation.handle = {};
    if (call.remote_handle != nullptr) {  // a window of no bytes has none
        std::memcpy(&operation.handle, call.remote_handle, sizeof(Handle));
    }
    operation.size = size;
    operation.peer = &peer_of(call.endpoint);
    operation.memory = reinterpret_cast<Memory*>(call.local_handle);
    operation.callback = call.callback;
    operation.context = call.context;
    operation.argument = call.argument;
    operation.local_handle = call.local_handle;
    return operation;
}

template <Direction direction>
int transfer(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint, void* local,
             std::uint64_t remote, OmpiHandle* local_handle, OmpiHandle* remote_handle,
             std::size_t size, int /*flags*/, int /*order*/,
             mca_btl_base_rdma_completion_fn_t callback, void* context, void* argument) noexcept {
    Operation& operation = operation_for(
        {endpoint, local, remote, local_handle, remote_handle, callback, context, argument},
        direction, size);
    if (local_handle == nullptr) {
        operation.memory = &runtime->for_btl.register_memory(
            operation.peer, local, size,
            direction == Direction::read ? Access::local_write : Access::local_read);
    }
    runtime->for_btl.start(operation);
    return OPAL_SUCCESS;
}

/// osc/rdma asks without looking at what we offer. When refused, it takes a lock and uses a get and
/// a put. On 4.1 it also asks, with no handle, for words that it has mapped itself.
int start_atomic(const Call& call, int flags, Atomic atomic) {
    constexpr std::size_t word = sizeof(std::uint64_t);
    if (flags != 0 || call.remote % word != 0 || call.remote_handle == nullptr) {
        return OPAL_ERR_NOT_SUPPORTED;
    }
    Operation& operation = operation_for(call, Direction::atomic, word);
    operation.atomic = atomic;
    runtime->for_btl.start(operation);
    return OPAL_SUCCESS;
}

int fetch_and_op(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint, void* local,
                 std::uint64_t remote, OmpiHandle* local_handle, OmpiHandle* remote_handle,
                 mca_btl_base_atomic_op_t op, std::uint64_t operand, int flags, int /*order*/,
                 mca_btl_base_rdma_completion_fn_t callback, void* context,
                 void* argument) noexcept {
    return op != MCA_BTL_ATOMIC_ADD ? OPAL_ERR_NOT_SUPPORTED
                                    : start_atomic({endpoint, local, remote, local_handle,
                                                    remote_handle, callback, context, argument},
                                                   flags, {1, operand, 0});
}

int compare_and_swap(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
                     void* local, std::uint64_t remote, OmpiHandle* local_handle,
                     OmpiHandle* remote_handle, std::uint64_t compare, std::uint64_t value,
                     int flags, int /*order*/, mca_btl_base_rdma_completion_fn_t callback,
                     void* context, void* argument) noexcept {
    return start_atomic(
        {endpoint, local, remote, local_handle, remote_handle, callback, context, argument}, flags,
        {0, value, compare});
}

}  // namespace

void prepare_rdma() {
    module.btl_flags |= MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS |
                        (ompi::passes_device_buffers ? ompi::device_get_flag : 0);
    module.btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_CSWAP;
    module.btl_registration_handle_size = sizeof(Handle);
    // With no limits, ob1 hands over each contiguous message as one get, which we cut as we like.
    module.btl_get_limit = module.btl_put_limit = SIZE_MAX;
    module.btl_min_rdma_pipeline_size = SIZE_MAX;
    module.btl_rdma_pipeline_frag_size = SIZE_MAX;
    module.btl_rdma_pipeline_send_length = module.btl_max_send_size;
    module.btl_register_mem = register_mem;
    module.btl_deregister_mem = deregister_mem;
    module.btl_get = transfer<Direction::read>;
    module.btl_put = transfer<Direction::write>;
    module.btl_atomic_fop = fetch_and_op;
    module.btl_atomic_cswap = compare_and_swap;
}

void State::transferred(Transfer& transfer) noexcept {
    auto& operation = static_cast<Operation&>(transfer);
    if (operation.result != Result::done && runtime->can_outlive != nullptr) [[unlikely]] {
        // osc/rdma ignores a completion's status, and would take the operation for done. Under ob1,
        // fail() has already passed the error on.
        runtime->escalate("an operation on a window was lost", operation.peer);
    }
    if (operation.local_handle == nullptr && operation.memory != nullptr) {
        runtime->for_btl.deregister_memory(*operation.memory);
    }
    if (operation.callback != nullptr) {
        operation.callback(&module, endpoint_of(operation.peer), operation.local,
                           operation.local_handle, operation.context, operation.argument,
                           operation.result == Result::done ? OPAL_SUCCESS : OPAL_ERR_UNREACH);
    }
    give(operation);
}

}  // namespace vrdma::btl
