// The lanes of one process: opening those that can be opened, and choosing one for each peer.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/address.hpp"
#include "lanes/self/self_lane.hpp"
#include "lanes/shm/shm_lane.hpp"
#include "lanes/tcp/tcp_lane.hpp"
#include "lanes/verbs/verbs_lane.hpp"

namespace vrdma {

class Lanes {  // NOLINT(clang-analyzer-optin.performance.Padding): a rank has only one
  public:
    /// A lane that fails is left out with a warning. Throws Error if it was asked for by name.
    explicit Lanes(const Services& services);

    [[nodiscard]] Address address() const noexcept;
    [[nodiscard]] bool has_verbs() const noexcept { return verbs_ != nullptr; }

    /// Whether any peer is on the verbs lane. Until one is, windows are not worth pinning.
    [[nodiscard]] bool uses_verbs() const noexcept { return uses_verbs_; }
    /// This process on the verbs lane, or null.
    Peer* loopback() { return verbs_ ? verbs_->peer(services_.me, verbs_->address()) : nullptr; }
    /// These three are VerbsLane's.
    RailSet prepare_rdma(Peer* peer) noexcept { return verbs_->prepare_rdma(peer); }
    std::uint8_t atomic_rail(RailSet barred) noexcept { return verbs_->atomic_rail(barred); }
    [[nodiscard]] auto pause_control_thread() const {
        return verbs_ ? std::optional(verbs_->pause_control_thread()) : std::nullopt;
    }

    /// The peer that choose() has returned for this id, or null.
    [[nodiscard]] Peer* find(PeerId id) noexcept;
    /// The peer on the first lane that reaches it, or null.
    /// Throws Error if the two ranks could not understand each other.
    Peer* choose(PeerId id, Bytes address);
    /// For a peer that choose() found no lane for. Throws std::system_error.
    Peer& choose_tcp(PeerId id, const Address& address, std::unique_ptr<tcp::Socket> socket);
    /// Null until a peer has needed it. This needs no lock.
    [[nodiscard]] tcp::TcpLane* tcp() const noexcept {
        return open_tcp_.load(std::memory_order_acquire);
    }
    /// Why choose() found no lane.
    [[nodiscard]] std::string why_not(Bytes address) const;

    /// Each peer on the lane that was chosen for it.
    [[nodiscard]] const std::vector<Peer*>& peers() const noexcept { return chosen_; }

    int progress() noexcept {
        int count = self_ ? self_->progress() : 0;
        count += shm_ ? shm_->progress() : 0;
        count += tcp_ && tcp_->has_work() ? tcp_->progress() : 0;
        // After a local message, skip an idle verbs lane seven times in eight, to return sooner.
        if (!verbs_ || (count > 0 && verbs_->is_quiet() && ++polls_skipped_ % 8 != 0)) {
            return count;
        }
        return count + verbs_->progress();
    }

    bool end_bursts() noexcept { return verbs_ && verbs_->end_bursts(); }
    /// As ShmLane::await_any(). It looks only once if other lanes may bring the message.
    Peer* await_any(unsigned looks, std::size_t likely_size) noexcept {
        return shm_ ? shm_->await_any(uses_verbs_ || tcp_ ? 1 : looks, likely_size) : nullptr;
    }
    void tick() noexcept {
        if (shm_) {
            shm_->tick();
        }
    }

    /// Adds the descriptors on which the background thread is to sleep.
    void listen_in_background(std::vector<int>& descriptors) noexcept;
    /// The same for one of the program's threads. It adds none if all messages ring the Bell. It
    /// returns false if that thread must poll for a little longer.
    bool listen(std::vector<int>& descriptors) noexcept;
    /// Whether no lane has a copy under way or a timer running.
    [[nodiscard]] bool are_quiet() const noexcept {
        return (!shm_ || shm_->is_quiet()) && (!verbs_ || verbs_->is_quiet());
    }

    /// Whether the matching layer runs. Peers must agree.
    bool has_protocol = false;

  private:
    void open_verbs();

    const Services& services_;
    std::string no_verbs_ = "btl_vrdma_lanes leaves verbs out";
    std::optional<SelfLane> self_;
    std::optional<shm::ShmLane> shm_;
    std::unique_ptr<verbs::VerbsLane> verbs_;
    std::optional<tcp::TcpLane> tcp_;
    std::atomic<tcp::TcpLane*> open_tcp_ = nullptr;
    std::vector<Peer*> chosen_;
    bool uses_verbs_ = false;
    unsigned polls_skipped_ = 0;
};

}  // namespace vrdma
