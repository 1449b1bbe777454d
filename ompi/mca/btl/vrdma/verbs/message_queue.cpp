#include "verbs/message_queue.hpp"

#include <algorithm>
#include <utility>

#include "verbs/work.hpp"

namespace vrdma::verbs {

std::uint32_t MessageQueue::attach(Connection* connection) noexcept {
    if (connection_ != nullptr) {
        owed_ += owed_floor;  // our last acknowledgement may have gone down with it
    }
    connection_ = connection;
    posted_ = acknowledged_;
    post_packets();
    return connection != nullptr ? next_ - acknowledged_ : 0;
}

void MessageQueue::send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept {
    const PacketHeader header{received_, tag, static_cast<std::uint8_t>(buffer.pool->exhausted()),
                              0};
    std::memcpy(buffer.data, &header, sizeof header);
    owed_ = 0;
    owed_at_tick_ = false;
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
    Connection& connection = *connection_;
    ibv_send_wr request{};
    request.wr_id = work_id(Work::send, ++connection.requests);
    request.opcode = IBV_WR_SEND_WITH_IMM;
    request.imm_data = immediate;
    if (piece != nullptr) {
        request.sg_list = piece;
        request.num_sge = 1;
        request.send_flags = piece->length <= connection.max_inline ? IBV_SEND_INLINE : 0;
    }
    // Acknowledgements free the buffers, so completions are needed only to free the send queue.
    if (signalled || connection.requests - connection.signalled >= connection.message_depth / 4) {
        request.send_flags |= IBV_SEND_SIGNALED;
        connection.signalled = connection.requests;
    }
    connection.rail.counters.sends.add(piece != nullptr ? piece->length : 0);
    connection.post(connection.messages, request);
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
        owed_at_tick_ = false;
        post(nullptr, received_, false);
    }
}

void MessageQueue::acknowledge_old_debt() noexcept {
    if (owes_acknowledgement() && std::exchange(owed_at_tick_, true)) {
        acknowledge();
    }
}

bool MessageQueue::flush() noexcept {
    if (!awaits_acknowledgement()) {
        return true;
    }
    // The peer may have left MPI and acknowledge nothing more. Its device still does.
    if (posted_ == next_ && can_post() && connection_->signalled != connection_->requests) {
        post(nullptr, received_, true);
    }
    return connection_ != nullptr && posted_ == next_ &&
           connection_->completed == connection_->requests;
}

}  // namespace vrdma::verbs
