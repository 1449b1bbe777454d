// The module's memory registration, gets and puts.
#include "mca/module.hpp"

namespace vrdma::mca {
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
        &runtime->transport.add_memory(peer, base, size, access_for(flags)));
}

int deregister_mem(mca_btl_base_module_t* /*module*/, OmpiHandle* handle) noexcept {
    runtime->transport.remove_memory(*reinterpret_cast<Memory*>(handle));
    return OPAL_SUCCESS;
}

template <Direction direction>
int transfer(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint, void* local,
             std::uint64_t remote, OmpiHandle* local_handle, OmpiHandle* remote_handle,
             std::size_t size, int /*flags*/, int /*order*/,
             mca_btl_base_rdma_completion_fn_t callback, void* context, void* argument) noexcept {
    auto& operation = runtime->take<Operation>();
    operation.direction = direction;
    operation.local = static_cast<std::byte*>(local);
    operation.remote = remote;
    std::memcpy(&operation.handle, remote_handle, sizeof(Handle));
    operation.size = size;
    operation.peer = &peer_of(endpoint);
    operation.memory = reinterpret_cast<Memory*>(local_handle);
    if (local_handle == nullptr) {
        operation.memory = &runtime->transport.add_memory(
            operation.peer, local, size,
            direction == Direction::read ? Access::local_write : Access::local_read);
    }
    operation.callback = callback;
    operation.context = context;
    operation.argument = argument;
    operation.local_handle = local_handle;
    runtime->transport.start(operation);
    return OPAL_SUCCESS;
}

}  // namespace

void prepare_rdma() {
    module.btl_flags |=
        MCA_BTL_FLAGS_RDMA | (ompi::passes_device_buffers ? ompi::device_get_flag : 0);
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
}

void Runtime::transferred(Transfer& transfer) noexcept {
    auto& operation = static_cast<Operation&>(transfer);
    if (operation.local_handle == nullptr) {
        transport.remove_memory(*operation.memory);
    }
    if (operation.callback != nullptr) {
        operation.callback(&module, endpoint_of(operation.peer), operation.local,
                           operation.local_handle, operation.context, operation.argument,
                           operation.result == Result::done ? OPAL_SUCCESS : OPAL_ERR_UNREACH);
    }
    give(operation);
}

}  // namespace vrdma::mca
