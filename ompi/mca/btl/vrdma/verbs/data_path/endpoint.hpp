// The data path's state for one peer. It exists from the first use until the peer has left.
#pragma once

#include "core/sized_pools.hpp"
#include "verbs/data_path/connection_table.hpp"
#include "verbs/data_path/message_queue.hpp"
#include "verbs/data_path/rdma_queue.hpp"

namespace vrdma::verbs {

/// What the endpoints of a lane share. Members are in the order that makes destruction right.
struct LaneContext {
    /// Throws std::system_error.
    LaneContext(const Services& its_services, Survey survey, const Budget& budget);

    const Services& services;
    Rails rails;
    SizedPools send_buffers;
    RdmaPools stock;
    ConnectionTable connections;
    PairHistory history;
    std::vector<Endpoint*> watched;  // those with business pending
    Connector connector;
    Address address;  // as the control thread last told of it
};

class Endpoint {
  public:
    Endpoint(LaneContext& lane, RemotePeer& its_peer);

    /// A send buffer for a message that may go now, or null. send() must follow.
    [[gnu::always_inline]] cuda_reg::Buffer* reserve(std::size_t size) noexcept {
        cuda_reg::Buffer* buffer = messages_.has_room()
                                       ? lane_.send_buffers.take(MessageQueue::buffer_size(size))
                                       : nullptr;
        return buffer != nullptr ? buffer : reserve_slowly();
    }
    [[gnu::always_inline]] void send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept {
        messages_.send(buffer, tag, size);
        watch();
    }
    /// Returns whether the packet holds a message to pass on.
    [[gnu::always_inline]] bool on_packet(Connection& connection, std::uint32_t immediate,
                                          Bytes packet) noexcept {
        const MessageQueue::Arrival arrival =
            messages_.on_packet(connection.rail, immediate, packet);
        watch();
        if (arrival != MessageQueue::Arrival::fresh) [[unlikely]] {
            on_odd_packet(arrival);
        }
        return arrival == MessageQueue::Arrival::fresh;
    }
    void start(Copy& copy) noexcept;
    /// The rails on which memory for this peer is worth registering.
    [[nodiscard]] RailSet rails() const noexcept;
    /// Takes any completion but that of a successful receive.
    void on_completion(Connection& connection, const ibv_wc& completion) noexcept;
    bool flush() noexcept;
    /// The peer is lost if it answers on no pair of ports.
    void probe() noexcept;
    /// For the report.
    [[nodiscard]] std::string state() const;

    void on_event(events::RouteChanged& event) noexcept;
    void on_event(const events::Probed& event) noexcept;
    void on_event(events::AddressChanged /*event*/) noexcept;
    void on_event(events::Left /*event*/) noexcept;
    void on_event(const events::Lost& event) noexcept;
    void on_rail_down(Rail& rail, const std::string& cause) noexcept;

    /// For each tick of a clock, with `checking` five times a second. False once it needs no more.
    bool tick(bool checking) noexcept;
    /// Starts to close the connection, if nothing depends on it.
    bool try_to_close(Connection& connection) noexcept;
    /// One of its connections has been destroyed.
    void forget_connection() noexcept { --connections_; }
    [[nodiscard]] bool can_be_deleted() const noexcept { return peer.left && connections_ == 0; }

    RemotePeer& peer;

  private:
    /// Whether a connection for messages is wanted, beyond what the queue itself shows.
    enum class Demand : std::uint8_t {
        none,
        send,    // a message is waiting for one
        parked,  // ours was closed with all delivered, so there is no hurry to replay
    };

    void watch() noexcept {
        if (!watched_) {
            watched_ = true;
            lane_.watched.push_back(this);
        }
    }
    [[nodiscard]] bool has_ended() const noexcept { return peer.left || peer.lost; }
    /// Changes whenever something gets through.
    [[nodiscard]] std::uint32_t progress_count() const noexcept {
        return messages_.acknowledged() + rdma_.successes();
    }
    [[nodiscard]] bool is_waiting() const noexcept {
        return messages_.awaits_acknowledgement() || demand_ == Demand::send || !rdma_.idle();
    }
    [[gnu::noinline]] cuda_reg::Buffer* reserve_slowly() noexcept;
    [[gnu::noinline]] void on_odd_packet(MessageQueue::Arrival arrival) noexcept;
    void reroute() noexcept;
    void choose_message_route() noexcept;
    void check_progress() noexcept;
    void retest() noexcept;

    void retire(Route& route) noexcept;
    void on_failure(Route& route, const std::string& cause) noexcept;
    void warn_of(PortPair pair, const std::string& cause) noexcept;
    void give_up(const std::string& cause) noexcept;
    void end() noexcept;
    [[nodiscard]] std::string name_of(PortPair pair) const;

    LaneContext& lane_;
    /// One send buffer of its own, kept while other peers hold all of the shared ones.
    std::unique_ptr<cuda_reg::Pool> spare_;
    MessageQueue messages_;
    Routes routes_;
    RdmaQueue rdma_;
    bool watched_ = false;
    Demand demand_ = Demand::none;
    unsigned connections_ = 0;  // in the table, dead ones included

    std::uint32_t progress_at_check_ = 0;
    unsigned stalled_checks_ = 0;
    Millis next_retest_{};
    /// Connections that have failed in a row with nothing getting through, and since when.
    unsigned failures_ = 0;
    std::uint32_t progress_at_failure_ = 0;
    Millis failing_since_{};
};

}  // namespace vrdma::verbs
