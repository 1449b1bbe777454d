#include "verbs/rdma_queue.hpp"

#include <algorithm>
#include <utility>

#include "verbs/work.hpp"

namespace vrdma::verbs {

void RdmaQueue::attach(Connection* connection) noexcept {
    connection_ = connection;
    refusal_ = 0;
    pump();
}

void RdmaQueue::add(Copy& copy) noexcept {
    copies_.push(copy);
    if (posting_ == nullptr) {
        posting_ = &copy;
        posted_ = 0;
    }
    pump();
}

void RdmaQueue::abandon() noexcept {
    abandoned_ = true;
    attach(nullptr);
}

void RdmaQueue::finish_front(Result result) noexcept {
    done_ = 0;
    copies_.pop()->finish(result);
}

void RdmaQueue::pump() noexcept {
    if (in_flight_ == 0) {
        if (std::exchange(denied_, false)) {
            finish_front(Result::stage);
        }
        while (abandoned_ && !copies_.empty()) {
            finish_front(Result::failed);
        }
        carrier_ = connection_;
        carrier_failed_ = false;
        posting_ = copies_.front();
        posted_ = done_;
    }
    while (posting_ != nullptr && connection_ != nullptr && connection_ == carrier_ &&
           in_flight_ < Connection::rdma_depth && carrier_->rail.rdma_in_flight < Rail::max_rdma) {
        post(*posting_, std::min<std::size_t>(posting_->size - posted_, carrier_->max_transfer));
    }
}

void RdmaQueue::post(const Copy& copy, std::size_t size) noexcept {
    ibv_sge piece{to_wire(copy.local + posted_), static_cast<std::uint32_t>(size),
                  copy.pin->local_key(carrier_->rail.index)};
    ibv_send_wr request{};
    request.wr_id = work_id(Work::rdma, 0);
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = copy.direction == Direction::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    request.send_flags = IBV_SEND_SIGNALED;
    request.wr.rdma = {copy.remote + posted_, copy.handle.keys[carrier_->remote_rail]};
    ibv_send_wr* refused = nullptr;
    refusal_ = ibv_post_send(carrier_->rdma.get(), &request, &refused);
    if (refusal_ != 0) {
        connection_ = nullptr;
        return;
    }
    ++in_flight_;
    ++carrier_->rail.rdma_in_flight;
    posted_ += size;
    if (posted_ == copy.size) {
        posting_ = copy.next;
        posted_ = 0;
    }
}

void RdmaQueue::on_completion(Rail& rail, ibv_wc_status status) noexcept {
    --in_flight_;
    --rail.rdma_in_flight;
    if (status != IBV_WC_SUCCESS) {
        if (!std::exchange(carrier_failed_, true)) {
            denied_ = status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_LOC_PROT_ERR;
        }
        if (connection_ == carrier_) {
            connection_ = nullptr;
        }
    } else if (!carrier_failed_) {
        ++successes_;
        const std::size_t size = copies_.front()->size;
        done_ += std::min<std::size_t>(size - done_, carrier_->max_transfer);
        if (done_ == size) {
            finish_front(Result::done);
        }
    }
    pump();
}

}  // namespace vrdma::verbs
