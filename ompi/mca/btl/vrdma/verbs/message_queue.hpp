// Messages to and from one peer, each delivered once and in order across any number of connections.
//
// A packet is numbered and kept until the peer acknowledges it, which mostly rides on packets that
// come back. A new connection starts with all that is unacknowledged, and the peer drops what it
// has seen. The number travels as immediate data, not in the buffer: an acknowledgement may free a
// buffer while a replay of it is still queued, and that replay must stay a duplicate.
#pragma once

#include <array>

#include "verbs/connection.hpp"

namespace vrdma::verbs {

/// Precedes each message. A packet of no bytes is an acknowledgement, given as immediate data.
struct PacketHeader {
    std::uint32_t acknowledged;  // how many packets the sender of this one has received
    Tag tag;
    std::uint8_t urgent;  // it is short of buffers, so acknowledge at once
    std::uint16_t reserved;
};

class MessageQueue {
  public:
    static constexpr std::uint32_t window = 128;

    enum class Arrival : std::uint8_t { fresh, duplicate, acknowledgement, nonsense };

    MessageQueue() = default;
    MessageQueue(const MessageQueue&) = delete;
    MessageQueue& operator=(const MessageQueue&) = delete;
    ~MessageQueue() { discard(); }

    /// Sends on `connection` from now on, or holds everything if it is null.
    /// Returns the number of packets to be replayed.
    std::uint32_t attach(Connection* connection) noexcept;
    [[nodiscard]] Connection* connection() const noexcept { return connection_; }
    /// Gives up on all that is unacknowledged.
    void discard() noexcept { release_up_to(next_); }

    [[nodiscard]] bool has_room() const noexcept {
        return posted_ == next_ && next_ - acknowledged_ < window && can_post();
    }
    /// Takes over `buffer`, which has `size` bytes of message behind room for a PacketHeader.
    void send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept;
    /// Posts what the send queue had no room for.
    void post_packets() noexcept;

    Arrival on_packet(std::uint32_t immediate, Bytes packet) noexcept;
    [[nodiscard]] bool owes_acknowledgement() const noexcept { return owed_ > 0; }
    /// Whether the peer would soon have to wait for one.
    [[nodiscard]] bool owes_much() const noexcept { return owed_ >= owed_limit; }
    void acknowledge() noexcept;
    /// For each tick of a clock. A debt that is new since the last may yet ride on a reply.
    void acknowledge_old_debt() noexcept;

    [[nodiscard]] bool awaits_acknowledgement() const noexcept { return next_ != acknowledged_; }
    [[nodiscard]] std::uint32_t acknowledged() const noexcept { return acknowledged_; }
    /// Works toward the peer's device having every packet; true once it has.
    bool flush() noexcept;

  private:
    /// Debt is in bytes, with a floor for each packet: a quarter of a window, or 128 KiB.
    static constexpr std::size_t owed_limit = std::size_t{128} << 10U;
    static constexpr std::size_t owed_floor = owed_limit / (window / 4);

    struct Packet {
        cuda_reg::Buffer* buffer;
        std::uint32_t size;
    };

    [[nodiscard]] bool can_post() const noexcept {
        return connection_ != nullptr && connection_->refusal == 0 &&
               connection_->requests - connection_->completed < connection_->message_depth;
    }
    void post(ibv_sge* piece, std::uint32_t immediate, bool signalled) noexcept;
    void release_up_to(std::uint32_t count) noexcept;

    // Packet numbers, which wrap: acknowledged_ <= posted_ <= next_.
    std::uint32_t acknowledged_ = 0;
    std::uint32_t posted_ = 0;
    std::uint32_t next_ = 0;
    std::uint32_t received_ = 0;
    std::size_t owed_ = 0;
    bool owed_at_tick_ = false;
    Connection* connection_ = nullptr;
    std::array<Packet, window> packets_{};
};

}  // namespace vrdma::verbs
