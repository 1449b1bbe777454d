// Receive buffers, pre-posted on a queue that all peers of a rail share, or on one queue pair.
// Credits keep senders within them. If they run out even so, the hardware makes senders retry.
#pragma once

#include <deque>
#include <list>

#include "core/wire.hpp"
#include "cuda_reg/round_up.hpp"
#include "lanes/verbs/ports/handles.hpp"

namespace vrdma::verbs {

class ReceiveQueue {
  public:
    /// Posts to `shared`, or else to `own`, with the registry's domain of that index. Throws
    /// std::system_error.
    ReceiveQueue(cuda_reg::Registry& registry, std::size_t domain, ibv_srq* shared, ibv_qp* own,
                 std::size_t count, std::size_t size);

    /// Whole cache lines.
    static constexpr std::size_t stride(std::size_t size) { return cuda_reg::round_up(size, 64); }

    /// Posts further buffers. Throws std::system_error.
    void grow(std::size_t count);
    [[nodiscard]] std::size_t size() const noexcept { return slots_.size(); }

    /// The number of buffers that are waiting to be posted with the next batch.
    [[nodiscard]] std::size_t unposted() const noexcept { return batched_; }

    [[nodiscard]] static Bytes packet(const ibv_wc& completion) noexcept {
        return {from_wire(slot_of(completion.wr_id).piece.addr), completion.byte_len};
    }
    /// The buffer of that work request is posted again with the next batch. Returns 0, or an errno.
    int recycle(std::uint64_t id) noexcept {
        ibv_recv_wr& request = slot_of(id).request;
        request.next = batch_;
        batch_ = &request;
        return ++batched_ >= batch_size_ ? post() : 0;
    }

  private:
    /// A receive buffer. The address of its Slot is the id of its work request.
    struct Slot {
        ibv_recv_wr request;
        ibv_sge piece;
    };

    static Slot& slot_of(std::uint64_t id) noexcept {
        return *reinterpret_cast<Slot*>(from_wire(id));
    }
    int post() noexcept;

    cuda_reg::Registry& registry_;
    std::size_t domain_;
    ibv_srq* shared_;
    ibv_qp* own_;
    std::size_t buffer_size_;
    std::list<cuda_reg::Region> regions_;
    std::deque<Slot> slots_;
    ibv_recv_wr* batch_ = nullptr;
    std::size_t batched_ = 0;
    std::size_t batch_size_ = 1;
};

}  // namespace vrdma::verbs
