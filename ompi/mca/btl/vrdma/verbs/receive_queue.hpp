// The receive buffers of one port, pre-posted on a queue that all peers share. When they run out,
// the hardware makes senders retry: a slow receiver slows them and loses nothing.
#pragma once

#include <vector>

#include "cuda_reg/cuda_reg.hpp"
#include "verbs/handles.hpp"

namespace vrdma::verbs {

class ReceiveQueue {
  public:
    /// `domain` is the index of `pd` in the registry. Throws std::system_error.
    ReceiveQueue(cuda_reg::Registry& registry, ibv_pd* pd, std::size_t domain, std::size_t count,
                 std::size_t size);

    /// Whole cache lines.
    static constexpr std::size_t stride(std::size_t size) { return (size + 63) / 64 * 64; }

    [[nodiscard]] ibv_srq* get() const noexcept { return queue_.get(); }
    [[nodiscard]] const std::byte* buffer(std::size_t number) const noexcept {
        return memory_.data() + number * stride_;
    }

    /// The buffer is posted again with the next batch. Returns 0, or an errno.
    int recycle(std::size_t number) noexcept {
        requests_[number].next = batch_;
        batch_ = &requests_[number];
        return ++batched_ >= batch_size_ ? post() : 0;
    }

  private:
    int post() noexcept;

    std::size_t stride_;
    cuda_reg::Region memory_;
    Srq queue_;
    std::vector<ibv_sge> pieces_;
    std::vector<ibv_recv_wr> requests_;
    ibv_recv_wr* batch_ = nullptr;
    std::size_t batched_ = 0;
    std::size_t batch_size_;
};

}  // namespace vrdma::verbs
