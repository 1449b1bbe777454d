#include "verbs/receive_queue.hpp"

#include <algorithm>
#include <utility>

#include "core/wire.hpp"
#include "verbs/work.hpp"

namespace vrdma::verbs {
namespace {

// Enough to spread the cost of ringing the device's doorbell.
constexpr std::size_t largest_batch = 16;

}  // namespace

ReceiveQueue::ReceiveQueue(cuda_reg::Registry& registry, ibv_pd* pd, std::size_t domain,
                           std::size_t count, std::size_t size)
    : stride_(stride(size)),
      memory_(registry, count * stride_, Access::local_write),
      pieces_(count),
      requests_(count),
      batch_size_(std::clamp<std::size_t>(count / 4, 1, largest_batch)) {
    ibv_srq_init_attr shape{};
    shape.attr.max_wr = static_cast<std::uint32_t>(count);
    shape.attr.max_sge = 1;
    queue_.reset(made("ibv_create_srq", ibv_create_srq(pd, &shape)));
    for (std::size_t i = 0; i < count; ++i) {
        pieces_[i] = {to_wire(buffer(i)), static_cast<std::uint32_t>(size),
                      memory_.pin().local_key(domain)};
        requests_[i] = {work_id(Work::receive, i), nullptr, &pieces_[i], 1};
        check("ibv_post_srq_recv", recycle(i));
    }
    check("ibv_post_srq_recv", post());
}

int ReceiveQueue::post() noexcept {
    ibv_recv_wr* refused = nullptr;
    return std::exchange(batched_, 0) == 0
               ? 0
               : ibv_post_srq_recv(queue_.get(), std::exchange(batch_, nullptr), &refused);
}

}  // namespace vrdma::verbs
