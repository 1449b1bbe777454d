// The lane over InfiniBand or RoCE. verbs_lane.cpp has its data path, failover.cpp the coming and
// going of connections, and upkeep.cpp what is done by the clock.
#pragma once

#include <unordered_map>

#include "core/sized_pools.hpp"
#include "verbs/budget.hpp"
#include "verbs/connector.hpp"
#include "verbs/remote.hpp"

namespace vrdma::verbs {

class VerbsLane final : public Lane {
  public:
    /// `ports` is not empty. Throws Error.
    static std::unique_ptr<VerbsLane> open(const Services& services, std::vector<Port> ports);

    [[nodiscard]] const Card& card() const noexcept { return connector_.card(); }
    /// Null if none of the card's ports can pair with one of ours. Connects on first use.
    Remote* peer(PeerId id, const Card& card);
    /// For Handle::atomic_rail.
    [[nodiscard]] std::uint8_t atomic_rail() noexcept;

    std::byte* reserve(Peer& peer, std::size_t size) noexcept override;
    void commit(Peer& peer, Tag tag, std::size_t size) noexcept override;
    bool is_present(Peer& peer) noexcept override { return !static_cast<Remote&>(peer).left; }
    bool reaches(Peer& /*peer*/, const Handle& handle) noexcept override {
        return handle.has_keys != 0;
    }
    void start(Peer& peer, Copy& copy) noexcept override;
    std::optional<std::uint8_t> far_rails(const std::string& gpu) override;
    cuda_reg::Pool& outbound() noexcept override { return outbound_; }
    cuda_reg::Pool& inbound() noexcept override { return inbound_; }
    const std::byte* view(Peer& /*peer*/, std::uint64_t /*address*/,
                          std::size_t /*size*/) noexcept override {
        return nullptr;
    }
    int progress() noexcept override;
    /// Whether nothing is under way, or has lately been.
    [[nodiscard]] bool is_quiet() const noexcept { return watched_.empty(); }
    void probe(Peer& peer) noexcept override;
    bool flush(Peer& peer) noexcept override;

  private:
    /// Whose a queue pair is.
    struct Holder {
        Remote* remote;
        Connection* connection;
    };
    /// A dead connection, kept until the completions that it left behind have been taken.
    struct Retired {
        Remote* remote;
        std::shared_ptr<Connection> connection;
        Millis since;
    };

    VerbsLane(const Services& services, std::vector<Port> ports, const Budget& budget);

    Conversation& conversation(Remote& remote) noexcept;
    /// Null if the peer has left.
    Conversation* talk_to(Remote& remote) noexcept;
    void watch(Remote& remote) noexcept {
        if (!remote.talk->watched) {
            remote.talk->watched = true;
            watched_.push_back(&remote);
        }
    }
    int poll(Rail& rail) noexcept;
    Holder* holder_of(const Rail& rail, std::uint32_t qp) noexcept;
    void complete(Rail& rail, const ibv_wc& completion) noexcept;
    void complete_rdma(Remote& remote, Connection& connection, ibv_wc_status status) noexcept;
    void receive(Remote& remote, std::uint32_t immediate, Bytes packet) noexcept;

    void read_news() noexcept;
    void on_peer_news(News& news) noexcept;
    void on_route_news(Remote& remote, Path& path, RouteState state) noexcept;
    void on_failure(Remote& remote, const Connection& connection, ibv_wc_status status) noexcept;
    void on_rail_down(Rail& rail, const std::string& cause) noexcept;
    void break_down(Rail& rail, const std::string& cause) noexcept;
    void warn_of(const Remote& remote, const Path& path, const std::string& cause) noexcept;
    void steer(Conversation& talk) noexcept;
    void retire(Remote& remote, Path& path) noexcept;
    void reconnect(Remote& remote, Path& path, const std::string& cause) noexcept;
    void renew(Remote& remote, Path& path, const std::string& cause) noexcept;
    void give_up(Remote& remote, const std::string& cause) noexcept;
    void stop_talking(Remote& remote) noexcept;

    void upkeep() noexcept;
    bool attend(Remote& remote, bool probing) noexcept;
    void bury_retired() noexcept;
    void follow_gpu() noexcept;

    static std::uint64_t qp_key(const Rail& rail, std::uint32_t qp) noexcept {
        return std::uint64_t{rail.index} << 32U | qp;
    }

    const Services& services_;
    Rails rails_;
    SizedPools send_buffers_;
    cuda_reg::Pool outbound_;
    cuda_reg::Pool inbound_;
    RdmaStock stock_;
    cuda_reg::Buffer* reserved_ = nullptr;
    std::unordered_map<PeerId, Remote> peers_;
    std::unordered_map<std::uint64_t, Holder> holders_;
    std::vector<Retired> retired_;
    std::vector<Remote*> watched_;
    std::string gpu_;  // that the rails' distances are from
    // An acknowledgement that finds no packet to ride on goes alone after about this long.
    Ticker upkeep_ticker_{Millis(5)};
    Ticker probe_ticker_{Millis(1000)};
    Connector connector_;  // last, so that its thread stops first
};

}  // namespace vrdma::verbs
