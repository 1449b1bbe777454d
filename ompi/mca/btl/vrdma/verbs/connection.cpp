#include "verbs/connection.hpp"

#include <algorithm>

namespace vrdma::verbs {
namespace {

// 7 means for ever: a receiver that is out of buffers is slow, not dead.
constexpr std::uint8_t receiver_not_ready_retries = 7;
constexpr std::uint8_t receiver_not_ready_pause = 12;  // 0.64 ms
constexpr std::uint32_t packet_number_mask = 0xffffff;

std::uint8_t read_limit(int reported) {
    return static_cast<std::uint8_t>(std::clamp(reported, 1, 16));
}

}  // namespace

Connection::Connection(Rail& its_rail, std::uint8_t its_route, std::uint32_t its_epoch)
    : rail(its_rail),
      route(its_route),
      epoch(its_epoch),
      message_depth(rail.port.queue_depth(256)),  // a full window, and acknowledgements beside it
      rdma_depth(rail.port.queue_depth(64)),
      messages(make_message_qp()),
      rdma([this] {
          ibv_qp_init_attr shape{};
          shape.cap = {rdma_depth, 1, 1, 1, 0};
          return make_qp(shape, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                    (rail.port.has_atomics() ? IBV_ACCESS_REMOTE_ATOMIC : 0));
      }()),
      // Queue pair numbers are reused, and packets for an earlier holder may still be about.
      first_packet_(make_secret() & packet_number_mask) {}

Qp Connection::make_qp(ibv_qp_init_attr& shape, unsigned access) {
    shape.send_cq = shape.recv_cq = rail.completions.get();
    shape.qp_type = IBV_QPT_RC;
    Qp qp(made("ibv_create_qp", ibv_create_qp(rail.pd.get(), &shape)));
    ibv_qp_attr attributes{};
    attributes.port_num = rail.port.number;
    attributes.pkey_index = rail.port.pkey_index;
    attributes.qp_access_flags = access;
    move_to(IBV_QPS_INIT, qp, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return qp;
}

Qp Connection::make_message_qp() {
    // No call tells a device's inline limit. 220 bytes fill a 256-byte queue entry on ConnectX.
    for (max_inline = 220;; max_inline /= 4) {
        ibv_qp_init_attr shape{};
        shape.srq = rail.receives->get();
        shape.cap = {message_depth, 0, 1, 0, max_inline};
        try {
            return make_qp(shape, 0);
        } catch (const std::system_error&) {
            if (max_inline == 0) {
                throw;
            }
        }
    }
}

ConnectionEnd Connection::end() const noexcept {
    return {messages->qp_num, rdma->qp_num, first_packet_,
            read_limit(rail.port.limits.max_qp_rd_atom), rail.port.attributes.max_msg_sz};
}

void Connection::arm(const PortAddress& address, const ConnectionEnd& other) {
    max_transfer =
        std::clamp<std::uint64_t>(other.max_transfer, 1, rail.port.attributes.max_msg_sz);

    ibv_qp_attr attributes{};
    attributes.ah_attr = rail.port.path_to(address, rail.settings);
    attributes.path_mtu = std::min(rail.port.attributes.active_mtu, ibv_mtu(address.mtu & 7U));
    attributes.rq_psn = other.first_packet & packet_number_mask;
    attributes.max_dest_rd_atomic = read_limit(rail.port.limits.max_qp_rd_atom);
    attributes.min_rnr_timer = receiver_not_ready_pause;
    attributes.sq_psn = first_packet_;
    attributes.timeout = rail.settings.ack_timeout;
    attributes.retry_cnt = rail.settings.retry_count;
    attributes.rnr_retry = receiver_not_ready_retries;
    attributes.max_rd_atomic = read_limit(
        std::min(rail.port.limits.max_qp_init_rd_atom, static_cast<int>(other.max_reads)));

    for (const Qp* qp : {&messages, &rdma}) {
        attributes.dest_qp_num = qp == &messages ? other.message_qp : other.rdma_qp;
        if ((*qp)->state == IBV_QPS_INIT) {  // an earlier try may have got further
            move_to(IBV_QPS_RTR, *qp, attributes,
                    IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        }
        if ((*qp)->state != IBV_QPS_RTS) {
            move_to(IBV_QPS_RTS, *qp, attributes,
                    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC);
        }
    }
}

void Connection::kill() noexcept {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    // Any state may go to this one. It fails only with the device gone, which lands nothing either.
    ibv_modify_qp(messages.get(), &attributes, IBV_QP_STATE);
    ibv_modify_qp(rdma.get(), &attributes, IBV_QP_STATE);
}

}  // namespace vrdma::verbs
