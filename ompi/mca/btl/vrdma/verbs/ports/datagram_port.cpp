#include "verbs/ports/datagram_port.hpp"

#include <algorithm>
#include <thread>
#include <utility>

namespace vrdma::verbs {
namespace {

constexpr std::uint32_t queue_key = 0x76726d61;  // the top bit is for privileged keys

}  // namespace

DatagramPort::DatagramPort(cuda_reg::Registry& registry, Rail& rail)
    : rail_(rail),
      memory_(registry, footprint, Access::local_write, nullptr, 1U << rail.index),
      channel_(made("ibv_create_comp_channel", ibv_create_comp_channel(rail.pd->context))),
      receive_depth_(std::min<unsigned>(receive_slots, rail.caps.datagram_depth)),
      send_depth_(std::min<unsigned>(send_slots, receive_depth_)) {
    arrivals_.reset(made("ibv_create_cq", ibv_create_cq(rail.pd->context, receive_depth_, nullptr,
                                                        channel_.get(), 0)));
    departures_.reset(
        made("ibv_create_cq", ibv_create_cq(rail.pd->context, send_depth_, nullptr, nullptr, 0)));
    make_non_blocking(channel_->fd);
    ibv_qp_init_attr shape{};
    shape.send_cq = departures_.get();
    shape.recv_cq = arrivals_.get();
    shape.cap = {send_depth_, receive_depth_, 1, 1, 0};
    shape.qp_type = IBV_QPT_UD;
    shape.sq_sig_all = 1;
    qp_.reset(made("ibv_create_qp", ibv_create_qp(rail.pd.get(), &shape)));
    start();
}

void DatagramPort::start() {
    ibv_qp_attr attributes{};
    attributes.port_num = rail_.port.number;
    attributes.pkey_index = rail_.port.pkey_index;
    attributes.qkey = queue_key;
    move_to(IBV_QPS_INIT, qp_, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    check("ibv_req_notify_cq", ibv_req_notify_cq(arrivals_.get(), 0));
    for (std::size_t slot = 0; slot < receive_depth_; ++slot) {
        post_receive(slot);
    }
    move_to(IBV_QPS_RTR, qp_);
    move_to(IBV_QPS_RTS, qp_, attributes, IBV_QP_SQ_PSN);
}

PortAddress DatagramPort::address() const noexcept {
    PortAddress address = rail_.port.address();
    address.control_qp = qp_->qp_num;
    return address;
}

std::byte* DatagramPort::slot_memory(std::size_t slot) const noexcept {
    return memory_.data() + slot * slot_size;
}

void DatagramPort::post_receive(std::size_t slot) noexcept {
    ibv_sge piece{to_wire(slot_memory(slot)), slot_size, memory_.pin().local_key(rail_.index)};
    ibv_recv_wr request{slot, nullptr, &piece, 1};
    ibv_recv_wr* refused = nullptr;
    broken_ = ibv_post_recv(qp_.get(), &request, &refused) != 0 || broken_;
}

void DatagramPort::reap_sends() noexcept {
    for (ibv_wc done{}; ibv_poll_cq(departures_.get(), 1, &done) > 0; ++departed_) {
        broken_ = broken_ || done.status != IBV_WC_SUCCESS;
    }
}

ibv_ah* DatagramPort::path_to(const PortAddress& address) {
    Destination& destination = destinations_[{address.gid, address.lid}];
    Millis& held_until = held_until_[address.ordinal];
    const bool is_new = destination.retry_at == Millis{};
    if (const Millis began = now();
        !destination.path && began >= (is_new ? held_until : destination.retry_at)) {
        ibv_ah_attr way = rail_.port.path_to(address, rail_.settings);
        destination.path.reset(ibv_create_ah(rail_.pd.get(), &way));
        destination.error = errno;
        destination.retry_at = began + 4 * (now() - began);
        held_until = is_new && !destination.path ? destination.retry_at : held_until;
    }
    errno = destination.error;
    return made("ibv_create_ah", destination.path.get());
}

void DatagramPort::send(const PortAddress& to, Bytes datagram) {
    if (broken_) {
        return;
    }
    ibv_ah* path = path_to(to);
    linger(send_depth_ - 1);
    if (sent_ - departed_ == send_depth_) {
        broken_ = true;  // or each later one would wait as long
        return;
    }
    const std::size_t slot = sent_ % send_depth_;
    std::byte* memory = slot_memory(receive_slots + slot);
    std::ranges::copy(datagram, memory);
    ibv_sge piece{to_wire(memory), static_cast<std::uint32_t>(datagram.size()),
                  memory_.pin().local_key(rail_.index)};
    ibv_send_wr request{};
    request.wr_id = slot;
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = IBV_WR_SEND;
    request.wr.ud.ah = path;
    request.wr.ud.remote_qpn = to.control_qp;
    request.wr.ud.remote_qkey = queue_key;
    ibv_send_wr* refused = nullptr;
    if (ibv_post_send(qp_.get(), &request, &refused) == 0) {
        ++sent_;
    } else {
        broken_ = true;
    }
}

bool DatagramPort::receive(const std::function<void(Bytes)>& take) {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) {
        ibv_ack_cq_events(queue, 1);
        broken_ = ibv_req_notify_cq(queue, 0) != 0 || broken_;
    }
    std::size_t left = receive_slots;
    for (ibv_wc done{}; left > 0 && ibv_poll_cq(arrivals_.get(), 1, &done) > 0; --left) {
        if (done.status != IBV_WC_SUCCESS) {
            broken_ = true;
            continue;
        }
        if (done.byte_len >= sizeof(ibv_grh)) {
            take(Bytes(slot_memory(done.wr_id), done.byte_len).subspan(sizeof(ibv_grh)));
        }
        post_receive(done.wr_id);
    }
    reap_sends();
    if (broken_) {
        // A link that goes down can take the queue pair with it. Starting it afresh keeps its
        // number, which peers have on our address.
        move_to(IBV_QPS_RESET, qp_);
        for (ibv_wc done{}; ibv_poll_cq(arrivals_.get(), 1, &done) > 0;) {
        }
        reap_sends();
        departed_ = sent_;
        if (std::exchange(moved_, false)) {
            destinations_.clear();
            held_until_.clear();
        }
        start();
        broken_ = false;
    }
    return left == 0;
}

void DatagramPort::linger(std::size_t left) noexcept {
    reap_sends();
    for (int waits = 0; waits < 100 && sent_ - departed_ > left; ++waits) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        reap_sends();
    }
}

}  // namespace vrdma::verbs
