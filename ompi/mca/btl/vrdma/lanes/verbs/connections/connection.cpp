#include "lanes/verbs/connections/connection.hpp"

#include <algorithm>
#include <bit>

#include "lanes/verbs/connections/retry.hpp"

namespace vrdma::verbs {
namespace {

// 7 means for ever: a receiver that is out of buffers is slow, not dead.
constexpr std::uint8_t receiver_not_ready_retries = 7;
constexpr std::uint8_t receiver_not_ready_pause = 12;  // 0.64 ms
constexpr std::uint32_t packet_number_mask = 0xffffff;
// This is not 7, because Soft-RoCE takes that to mean for ever.
constexpr std::uint8_t atomic_retries = 6;

/// The ack timeout with which those retries outlast btl_vrdma_peer_timeout.
std::uint8_t atomic_timeout(const Settings& settings) {
    const std::uint64_t each_try =
        std::chrono::nanoseconds(settings.peer_timeout).count() / atomic_retries;
    return std::clamp<std::uint64_t>(std::bit_width(each_try / 4096), settings.ack_timeout, 31);
}

cuda_reg::Registry& with_domain(cuda_reg::Registry& registry, const Rail& rail) {
    registry.set_domains({rail.pd.get()});
    registry.set_relaxed_ordering(rail.settings.relaxed_ordering);
    return registry;
}

}  // namespace

Connection::OwnReceives::OwnReceives(const Rail& rail, ibv_qp* qp)
    : registry({.load_cuda = false, .warn = nullptr}),
      queue(with_domain(registry, rail), 0, nullptr, qp, rail.caps.max_receives,
            rail.caps.packet_size) {}

Connection::Connection(Rail& its_rail, RouteKey its_key, std::uint32_t its_epoch)
    : rail(its_rail),
      key(its_key),
      epoch(its_epoch),
      // Queue pair numbers are reused, and packets for an earlier holder may still be about.
      psn_(random_number() & packet_number_mask),
      qp_(rail.make_queue_pair(key.slot == RouteKey::messages, this)) {
    ++rail.queue_pairs;
}

ConnectionEnd Connection::end() const noexcept {
    return {to_wire(rail.flush_page->data()),
            rail.flush_page->pin().remote_keys()[rail.index],
            number(),
            psn_,
            rail.port.attributes.max_msg_sz,
            rail.caps.reads_served,
            rail.caps.window};
}

void Connection::to_rts(const PortAddress& address, const ConnectionEnd& other) {
    remote = other;
    remote.max_transfer = std::clamp(other.max_transfer, 1U, rail.port.attributes.max_msg_sz);
    remote.window = std::clamp<std::uint32_t>(other.window, 1, UINT8_MAX);

    const bool for_atomics = key.slot == RouteKey::atomics;
    ibv_qp_attr attributes{};
    if (key.slot != RouteKey::messages) {
        attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                     (rail.caps.has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    }
    attributes.ah_attr = rail.port.path_to(address, rail.settings);
    attributes.dest_qp_num = other.qp;
    attributes.path_mtu = std::min(rail.port.attributes.active_mtu, ibv_mtu(address.mtu & 7U));
    attributes.rq_psn = other.psn & packet_number_mask;
    attributes.max_dest_rd_atomic = rail.caps.reads_served;
    attributes.min_rnr_timer = receiver_not_ready_pause;
    attributes.sq_psn = psn_;
    attributes.timeout = for_atomics ? atomic_timeout(rail.settings) : rail.settings.ack_timeout;
    attributes.retry_cnt = for_atomics ? atomic_retries : rail.settings.retry_count;
    attributes.rnr_retry = receiver_not_ready_retries;
    attributes.max_rd_atomic =
        std::clamp<std::uint32_t>(other.max_reads, 1, rail.caps.reads_issued);
    rail.connect(qp_, attributes);
    if (key.slot == RouteKey::messages && !rail.caps.has_srq) {
        own_ = std::make_unique<OwnReceives>(rail, qp_.get());
    }
}

void Connection::kill() noexcept {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    // Any state may go to the error state. That fails only if the device is gone, and then no data
    // lands either.
    ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
}

}  // namespace vrdma::verbs
