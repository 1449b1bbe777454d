// A move-only owner for each kind of verbs object, and errors for the calls that make them.
#pragma once

#include <fcntl.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <system_error>

namespace vrdma::verbs {

template <auto destroy>
struct Destroyer {
    template <typename T>
    void operator()(T* object) const noexcept {
        destroy(object);
    }
};

template <typename T, auto destroy>
using Owner = std::unique_ptr<T, Destroyer<destroy>>;

/// A wrapper, because the library's own function is static and so would have a different address in
/// each file.
inline int free_thread_domain(ibv_td* domain) {
    return ibv_dealloc_td(domain);
}

using DeviceList = Owner<ibv_device*, ibv_free_device_list>;
using Context = Owner<ibv_context, ibv_close_device>;
using Pd = Owner<ibv_pd, ibv_dealloc_pd>;
using ThreadDomain = Owner<ibv_td, free_thread_domain>;
using CompletionChannel = Owner<ibv_comp_channel, ibv_destroy_comp_channel>;
using Cq = Owner<ibv_cq, ibv_destroy_cq>;
using Srq = Owner<ibv_srq, ibv_destroy_srq>;
using Qp = Owner<ibv_qp, ibv_destroy_qp>;
using Ah = Owner<ibv_ah, ibv_destroy_ah>;

/// Throws std::system_error if `call` returned null.
template <typename T>
T* made(const char* call, T* object) {
    if (object == nullptr) {
        throw std::system_error(errno, std::generic_category(), call);
    }
    return object;
}

/// Throws std::system_error unless `call` returned 0.
inline void check(const char* call, int result) {
    if (result != 0) {
        throw std::system_error(result > 0 ? result : errno, std::generic_category(), call);
    }
}

/// Throws std::system_error.
inline void make_non_blocking(int descriptor) {
    check("fcntl", fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK));
}

/// Has the queue's next completion make the channel readable. Returns whether it will.
inline bool arm(const CompletionChannel& channel, const Cq& completions) noexcept {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (ibv_get_cq_event(channel.get(), &queue, &unused) == 0) {
        ibv_ack_cq_events(queue, 1);
    }
    return ibv_req_notify_cq(completions.get(), 0) == 0;
}

/// With a limit of 0 on locked memory, the kernel says that locking is not permitted.
inline bool is_out_of_memory(const std::system_error& error) noexcept {
    return error.code() == std::errc::not_enough_memory ||
           error.code() == std::errc::operation_not_permitted;
}

/// Takes `qp` to `state`, setting the other attributes in `mask`.
inline void move_to(ibv_qp_state state, const Qp& qp, ibv_qp_attr attributes = {}, int mask = 0) {
    attributes.qp_state = state;
    check("ibv_modify_qp", ibv_modify_qp(qp.get(), &attributes, IBV_QP_STATE | mask));
}

}  // namespace vrdma::verbs
