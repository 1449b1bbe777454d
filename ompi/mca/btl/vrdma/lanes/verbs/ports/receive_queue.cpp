#include "lanes/verbs/ports/receive_queue.hpp"

#include <algorithm>
#include <utility>

#include "lanes/verbs/ports/work.hpp"

namespace vrdma::verbs {
namespace {

// Enough to spread the cost of ringing the device's doorbell.
constexpr std::size_t largest_batch = 16;

}  // namespace

ReceiveQueue::ReceiveQueue(cuda_reg::Registry& registry, std::size_t domain, ibv_srq* shared,
                           ibv_qp* own, std::size_t count, std::size_t size)
    : registry_(registry), domain_(domain), shared_(shared), own_(own), buffer_size_(size) {
    grow(count);
}

void ReceiveQueue::grow(std::size_t count) {
    const cuda_reg::Region& region = regions_.emplace_back(
        registry_, count * stride(buffer_size_), Access::local_write, nullptr, 1U << domain_);
    batch_size_ = std::clamp<std::size_t>((size() + count) / 8, 1, largest_batch);
    for (std::size_t i = 0; i < count; ++i) {
        Slot& slot = slots_.emplace_back();
        slot.piece = {to_wire(region.data() + i * stride(buffer_size_)),
                      static_cast<std::uint32_t>(buffer_size_), region.pin().local_key(domain_)};
        slot.request = {to_wire(&slot), nullptr, &slot.piece, 1};
        assert(work_kind(slot.request.wr_id) == Work::receive);
        check("ibv_post_recv", recycle(slot.request.wr_id));
    }
    check("ibv_post_recv", post());
}

int ReceiveQueue::post() noexcept {
    ibv_recv_wr* first = std::exchange(batch_, nullptr);
    ibv_recv_wr* refused = nullptr;
    if (std::exchange(batched_, 0) == 0) {
        return 0;
    }
    return shared_ != nullptr ? ibv_post_srq_recv(shared_, first, &refused)
                              : ibv_post_recv(own_, first, &refused);
}

}  // namespace vrdma::verbs
