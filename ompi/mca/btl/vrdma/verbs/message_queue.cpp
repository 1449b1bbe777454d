#include "verbs/message_queue.hpp"

#include <algorithm>

#include "verbs/work.hpp"

namespace vrdma::verbs {
namespace {

// Acknowledgements free the buffers, so completions are needed only to free the send queue.
constexpr std::uint32_t signal_every = 64;

}  // namespace

std::uint32_t MessageQueue::attach(Connection* connection) noexcept {
    connection_ = connection;
    completed_ = signalled_ = requests_ = 0;
    refusal_ = 0;
    posted_ = acknowledged_;
    post_packets();
    return connection != nullptr ? next_ - acknowledged_ : 0;
}

void MessageQueue::send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept {
    const PacketHeader header{received_, tag, static_cast<std::uint8_t>(buffer.pool->exhausted()),
                              0};
    std::memcpy(buffer.data, &header, sizeof header);
    owed_ = 0;
    packets_[next_++ % window] = {&buffer, static_cast<std::uint32_t>(sizeof header + size)};
    post_packets();
}

void MessageQueue::post_packets() noexcept {
    for (; posted_ != next_ && can_post(); ++posted_) {
        const Packet& packet = packets_[posted_ % window];
        ibv_sge piece{to_wire(packet.buffer->data), packet.size,
                      packet.buffer->pin->local_key(connection_->rail.index)};
        post(&piece, posted_, false);
    }
}

void MessageQueue::post(ibv_sge* piece, std::uint32_t immediate, bool signalled) noexcept {
    ibv_send_wr request{};
    request.wr_id = work_id(Work::send, ++requests_);
    request.opcode = IBV_WR_SEND_WITH_IMM;
    request.imm_data = immediate;
    if (piece != nullptr) {
        request.sg_list = piece;
        request.num_sge = 1;
        request.send_flags = piece->length <= connection_->max_inline ? IBV_SEND_INLINE : 0;
    }
    if (signalled || requests_ - signalled_ >= signal_every) {
        request.send_flags |= IBV_SEND_SIGNALED;
        signalled_ = requests_;
    }
    ibv_send_wr* refused = nullptr;
    const int result = ibv_post_send(connection_->messages.get(), &request, &refused);
    if (result != 0) [[unlikely]] {
        refusal_ = result;
        connection_ = nullptr;  // a later packet must not overtake this one
    }
}

void MessageQueue::on_sent(std::uint64_t number) noexcept {
    completed_ = static_cast<std::uint32_t>(number);
    post_packets();
}

void MessageQueue::release_up_to(std::uint32_t count) noexcept {
    if (count - acknowledged_ > next_ - acknowledged_) {
        return;  // old news, from a replay
    }
    if (count - acknowledged_ > posted_ - acknowledged_) {
        posted_ = count;
    }
    for (; acknowledged_ != count; ++acknowledged_) {
        cuda_reg::Pool::give(packets_[acknowledged_ % window].buffer);
    }
}

MessageQueue::Arrival MessageQueue::on_packet(std::uint32_t immediate, Bytes packet) noexcept {
    if (packet.empty()) {
        release_up_to(immediate);
        return Arrival::acknowledgement;
    }
    if (immediate != received_) [[unlikely]] {
        owed_ += owed_floor;  // our last acknowledgement went down with the old connection
        return static_cast<std::int32_t>(immediate - received_) < 0 ? Arrival::duplicate
                                                                    : Arrival::nonsense;
    }
    if (packet.size() < sizeof(PacketHeader)) [[unlikely]] {
        return Arrival::nonsense;
    }
    PacketHeader header;
    std::memcpy(&header, packet.data(), sizeof header);
    ++received_;
    owed_ += header.urgent != 0 ? owed_limit : std::max(packet.size(), owed_floor);
    release_up_to(header.acknowledged);
    return Arrival::fresh;
}

void MessageQueue::acknowledge() noexcept {
    if (can_post()) {
        owed_ = 0;
        post(nullptr, received_, false);
    }
}

bool MessageQueue::flush() noexcept {
    if (!awaits_acknowledgement()) {
        return true;
    }
    // The peer may have left MPI and acknowledge nothing more. Its device still does.
    if (posted_ == next_ && signalled_ != requests_ && can_post()) {
        post(nullptr, received_, true);
    }
    return connection_ != nullptr && posted_ == next_ && completed_ == requests_;
}

}  // namespace vrdma::verbs
