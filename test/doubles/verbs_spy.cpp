#include "doubles/verbs_spy.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <vector>

namespace vrdma::test {
namespace {

std::mutex mutex;
std::set<ibv_qp*> queue_pairs;
VerbsCounts counts;
std::atomic<bool> dropping_datagrams;
ibv_context_ops real_ops;
decltype(verbs_context::query_port) real_query_port;
std::uint32_t message_limit;

template <typename Function>
Function* real(Function* /*ours*/, const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
    if (qp->qp_type == IBV_QPT_RC) {
        const std::scoped_lock lock(mutex);
        const bool is_send = request->opcode == IBV_WR_SEND_WITH_IMM;
        counts.sends += is_send ? 1 : 0;
        counts.inline_sends += (request->send_flags & IBV_SEND_INLINE) != 0 ? 1 : 0;
        counts.signalled_sends += is_send && (request->send_flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
        counts.reads += request->opcode == IBV_WR_RDMA_READ ? 1 : 0;
        counts.writes += request->opcode == IBV_WR_RDMA_WRITE ? 1 : 0;
    } else if (dropping_datagrams) {
        ++request->wr.ud.remote_qkey;  // it leaves as ever, and its addressee throws it away
    }
    return real_ops.post_send(qp, request, refused);
}

void count_receives(const ibv_recv_wr* first) {
    const std::scoped_lock lock(mutex);
    ++counts.receive_posts;
    for (const ibv_recv_wr* request = first; request != nullptr; request = request->next) {
        ++counts.receives_posted;
    }
}

int post_srq_recv(ibv_srq* queue, ibv_recv_wr* first, ibv_recv_wr** refused) {
    count_receives(first);
    return real_ops.post_srq_recv(queue, first, refused);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* first, ibv_recv_wr** refused) {
    if (qp->qp_type == IBV_QPT_RC) {
        count_receives(first);
    }
    return real_ops.post_recv(qp, first, refused);
}

int query_port(ibv_context* context, std::uint8_t port, ibv_port_attr* attributes,
               std::size_t size) {
    const int result = real_query_port(context, port, attributes, size);
    if (message_limit != 0) {
        attributes->max_msg_sz = message_limit;
    }
    return result;
}

}  // namespace

VerbsCounts verbs_counts() {
    const std::scoped_lock lock(mutex);
    counts.queue_pairs = queue_pairs.size();
    return counts;
}

void break_a_queue_pair(std::mt19937_64& random) {
    const std::scoped_lock lock(mutex);
    std::vector<ibv_qp*> ready(queue_pairs.begin(), queue_pairs.end());
    std::erase_if(ready, [](const ibv_qp* qp) { return qp->state != IBV_QPS_RTS; });
    std::ranges::sort(ready, {}, &ibv_qp::qp_num);
    if (!ready.empty()) {
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_ERR;
        ibv_modify_qp(ready[random() % ready.size()], &attributes, IBV_QP_STATE);
    }
}

void limit_messages_to(std::uint32_t size) {
    message_limit = size;
}

void drop_datagrams(bool dropping) {
    dropping_datagrams = dropping;
}

}  // namespace vrdma::test

using namespace vrdma::test;

ibv_context* ibv_open_device(ibv_device* device) {
    ibv_context* context = real(ibv_open_device, "ibv_open_device")(device);
    if (context != nullptr) {
        if (real_ops.post_send == nullptr) {
            real_ops = context->ops;
            real_query_port = verbs_get_ctx(context)->query_port;
        }
        verbs_get_ctx(context)->query_port = query_port;
        context->ops.post_send = post_send;
        context->ops.post_srq_recv = post_srq_recv;
        context->ops.post_recv = post_recv;
    }
    return context;
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* shape) {
    ibv_qp* qp = real(ibv_create_qp, "ibv_create_qp")(pd, shape);
    if (qp != nullptr && qp->qp_type == IBV_QPT_RC) {
        const std::scoped_lock lock(mutex);
        queue_pairs.insert(qp);
    }
    return qp;
}

int ibv_destroy_qp(ibv_qp* qp) {
    {
        const std::scoped_lock lock(mutex);
        queue_pairs.erase(qp);
    }
    return real(ibv_destroy_qp, "ibv_destroy_qp")(qp);
}
