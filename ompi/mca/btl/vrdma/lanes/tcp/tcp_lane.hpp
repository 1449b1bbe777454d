// The lane of last resort under pml/vrdma, for peers that share neither memory nor an RDMA fabric
// with this rank. //
// A Socket keeps messages and puts in order. So a read is a request, which the owner
// answers with a put and a receipt, and a write is a put and a request for a receipt.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "lanes/lane.hpp"
#include "lanes/tcp/socket.hpp"

namespace vrdma::tcp {

enum class Kind : std::uint8_t { message, read, receipt_wanted, receipt, hello, goodbye };

struct Header {
    PeerId from;
    Kind kind;
    Tag tag;
    std::array<std::uint8_t, 6> reserved;
};

struct Read {
    std::uint64_t source;
    std::uint64_t target;
    std::uint64_t size;
};

class TcpLane final : public Lane {
  public:
    /// Throws std::system_error.
    explicit TcpLane(const Services& services);

    /// The socket is dropped if that peer already has one.
    Peer& add(PeerId id, std::unique_ptr<Socket> socket);
    /// Null unless it has been added.
    Peer* find(PeerId id) noexcept;
    void on_packet(Peer& from, Bytes packet) noexcept;
    /// The peer's socket has closed or would not open. Any thread may call this, with or without
    /// the lock.
    void on_failure(PeerId id) noexcept;
    /// Whether progress() has work. It needs no lock.
    [[nodiscard]] bool has_work() const noexcept {
        return has_work_.load(std::memory_order_relaxed);
    }

    std::byte* reserve(Peer& peer, std::size_t size) noexcept override;
    void commit(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool is_present(Peer& peer) noexcept override { return !peer.left; }
    std::string state_of(Peer& peer) override;
    bool reaches(Peer& /*peer*/, const Handle& /*handle*/) noexcept override { return true; }
    void start(Peer& peer, Copy& copy) noexcept override;
    cuda_reg::Pool& outbound() noexcept override { return outbound_; }
    cuda_reg::Pool& inbound() noexcept override { return inbound_; }
    const std::byte* view(Peer& /*peer*/, std::uint64_t /*address*/,
                          std::size_t /*size*/) noexcept override {
        return nullptr;
    }
    int progress() noexcept override;
    void probe(Peer& peer) noexcept override;
    bool flush(Peer& peer) noexcept override;

  private:
    struct TcpPeer : Peer {
        using Peer::Peer;
        std::unique_ptr<Socket> socket;
        bool has_sent = false;
        bool has_received = false;
        bool has_sent_goodbye = false;
        /// Copies that wait for their receipts, which come in order. The last few may not have
        /// started.
        std::deque<Copy*> copies;
        std::size_t unstarted = 0;
    };

    /// False if it is malformed.
    bool receive(TcpPeer& from, const Header& header, Bytes body) noexcept;
    std::byte* allocate(TcpPeer& to, std::size_t size) noexcept;
    void post(TcpPeer& to, Kind kind, Tag tag) noexcept;
    void tell(TcpPeer& to, Kind kind, Bytes body = {}) noexcept;
    void put(TcpPeer& to, const Read& what) noexcept;
    void start_copies(TcpPeer& peer) noexcept;
    void lose(TcpPeer& peer, bool has_left) noexcept;

    const Services& services_;
    Arena arena_;
    cuda_reg::Pool outbound_;
    cuda_reg::Pool inbound_;
    std::unordered_map<PeerId, TcpPeer> peers_;
    std::byte* reserved_ = nullptr;
    std::vector<TcpPeer*> left_by_background_;  // those with unstarted copies

    std::mutex failures_mutex_;
    std::vector<PeerId> failures_;
    std::atomic<bool> has_work_ = false;
};

}  // namespace vrdma::tcp
