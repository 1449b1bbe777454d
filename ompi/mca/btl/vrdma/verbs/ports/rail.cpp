#include "verbs/ports/rail.hpp"

#include <algorithm>

namespace vrdma::verbs {
namespace {

constexpr unsigned largest_window = 128;

}  // namespace

Rail::Rail(Port its_port, std::uint8_t its_index, const Services& services, const Budget& budget)
    : port(std::move(its_port)),
      index(its_index),
      settings(services.settings),
      counters(services.counters.rails.at(index)),
      caps(port.limits, budget, settings),
      pd(made("ibv_alloc_pd", ibv_alloc_pd(port.context.get()))) {
    send_request.opcode = IBV_WR_SEND_WITH_IMM;
    send_request.sg_list = &send_piece_;
}

void Rail::open(cuda_reg::Registry& registry) {
    if (settings.background_progress) {
        channel_.reset(
            made("ibv_create_comp_channel", ibv_create_comp_channel(port.context.get())));
        make_non_blocking(channel_->fd);
    }
    completions_.reset(
        made("ibv_create_cq", ibv_create_cq(port.context.get(), static_cast<int>(caps.completions),
                                            nullptr, channel_.get(), 0)));
    flush_page.emplace(registry, 1, Access::all, nullptr, 1U << index);
    if (caps.has_srq) {
        ibv_srq_init_attr shape{};
        shape.attr.max_wr = caps.max_receives;
        shape.attr.max_sge = 1;
        shared_queue_.reset(made("ibv_create_srq", ibv_create_srq(pd.get(), &shape)));
        receives.emplace(registry, index, shared_queue_.get(), nullptr, caps.first_receives,
                         caps.packet_size);
    }
    find_inline_size();
    counters.port = port.name;
}

int Rail::listen() noexcept {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) {
        ibv_ack_cq_events(queue, 1);
    }
    ibv_req_notify_cq(completions_.get(), 0);  // if it fails, the thread still wakes by the clock
    return channel_->fd;
}

/// No call tells a device's limit. These are what mlx5, bnxt_re and irdma, and older devices take.
void Rail::find_inline_size() {
    for (const std::uint32_t size : {220, 96, 48, 0}) {
        caps.inline_size = size;
        try {
            const Qp trial = make_queue_pair(true, nullptr);
            return;
        } catch (const std::system_error&) {
            if (size == 0) {
                throw;
            }
        }
    }
}

Qp Rail::make_queue_pair(bool for_messages, void* owner) const {
    ibv_qp_init_attr shape{};
    shape.qp_context = owner;
    shape.send_cq = shape.recv_cq = completions_.get();
    shape.qp_type = IBV_QPT_RC;
    if (!for_messages) {
        shape.cap = {caps.rdma_depth, 1, 1, 1, caps.inline_put_size()};
    } else if (caps.has_srq) {
        shape.srq = shared_queue_.get();
        shape.cap = {caps.message_depth, 0, 1, 0, caps.inline_size};
    } else {
        shape.cap = {caps.message_depth, caps.max_receives, 1, 1, caps.inline_size};
    }
    return Qp(made("ibv_create_qp", ibv_create_qp(pd.get(), &shape)));
}

Connection* Rail::look_up(std::uint32_t qp) noexcept {
    const auto found = connections_.find(qp);
    if (found == connections_.end()) {
        return nullptr;
    }
    last_ = *found;
    return found->second;
}

unsigned Rail::lend(unsigned held, unsigned used) noexcept {
    if (!receives) {
        return 0;
    }
    take_back(held);
    const unsigned wanted = largest_window - caps.window;
    // The rest are for the peers' own windows, acknowledgements, and the batch to be posted.
    const auto lendable = [this] { return static_cast<unsigned>(receives->size() * 3 / 8); };
    if (can_grow_ && receives->size() < caps.max_receives && lendable() < lent_ + wanted) {
        try {
            receives->grow(
                std::min<std::size_t>(caps.first_receives, caps.max_receives - receives->size()));
        } catch (const std::system_error&) {
            can_grow_ = false;
        }
    }
    assert(lent_ <= lendable());
    const unsigned fair = std::min({wanted, lendable() / (borrowers_ + 1), lendable() - lent_});
    // What the sender has been told it may send cannot be taken back.
    const unsigned granted = std::max(fair, held - std::min(held, used));
    lent_ += granted;
    borrowers_ += granted > 0 ? 1 : 0;
    return granted;
}

void Rail::take_back(unsigned held) noexcept {
    assert(held <= lent_);
    lent_ -= held;
    borrowers_ -= held > 0 ? 1 : 0;
}

}  // namespace vrdma::verbs
