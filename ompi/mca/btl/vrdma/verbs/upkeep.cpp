// What the verbs lane does by the clock: late acknowledgements, probes, and clearing away the dead.
#include <utility>

#include "verbs/affinity.hpp"
#include "verbs/verbs_lane.hpp"

namespace vrdma::verbs {
namespace {

// Destroying a queue pair takes its completions out of the queue, and with them the receive buffers
// that they name. A device has long since written them all by this time.
constexpr Millis grace(1000);
// A connection that fails for a reason other than its rail has been replaced by then.
constexpr Millis time_to_renew(200);

}  // namespace

void VerbsLane::probe(Peer& peer) noexcept {
    auto& remote = static_cast<Remote&>(peer);
    if (remote.left) {
        services_.listener.lose(peer, {"remote-left", {}});
    } else if (remote.talk) {
        connector_.probe(peer.id);
        watch(remote);
    }
}

void VerbsLane::upkeep() noexcept {
    const bool probing = probe_ticker_.due();
    if (probing && rails_.size() > 1) {
        follow_gpu();
    }
    bury_retired();
    std::erase_if(watched_, [&](Remote* remote) {
        if (attend(*remote, probing)) {
            return false;
        }
        remote->talk->watched = false;
        if (remote->left) {
            remote->talk.reset();
        }
        return true;
    });
}

/// Returns whether there is still business with the peer.
bool VerbsLane::attend(Remote& remote, bool probing) noexcept {
    Conversation& talk = *remote.talk;
    if (remote.left || remote.lost) {
        return talk.retired > 0;
    }
    for (Path& path : talk.paths) {
        if (path.failure != nullptr && now() - path.changed >= time_to_renew) {
            warn_of(remote, path, std::exchange(path.failure, nullptr));
        }
        if (path.connection && path.connection->refusal != 0) {
            reconnect(
                remote, path,
                "ibv_post_send: " + std::generic_category().message(path.connection->refusal));
        }
    }
    steer(talk);
    talk.messages.acknowledge_old_debt();
    const bool waiting = talk.messages.awaits_acknowledgement() || !talk.rdma.idle();
    if (probing && waiting &&
        std::exchange(talk.headway_at_probe, talk.headway()) == talk.headway()) {
        probe(remote);
    }
    return waiting || talk.messages.owes_acknowledgement();
}

void VerbsLane::bury_retired() noexcept {
    std::erase_if(retired_, [this](const Retired& retired) {
        Connection& connection = *retired.connection;
        const bool gone = connection.rail.gone;
        if (gone) {
            connection.kill();
            while (!connection.in_flight.empty()) {
                complete_rdma(*retired.remote, connection, IBV_WC_FATAL_ERR);
            }
        }
        if (now() - retired.since < grace || !(gone || connection.rail.drained()) ||
            !connection.in_flight.empty()) {
            return false;
        }
        holders_.erase(qp_key(connection.rail, connection.messages->qp_num));
        holders_.erase(qp_key(connection.rail, connection.rdma->qp_num));
        --retired.remote->talk->retired;
        return true;
    });
}

/// A program may choose its GPU at any time.
void VerbsLane::follow_gpu() noexcept {
    std::string gpu = services_.registry.gpu_address();
    if (!gpu.empty() && gpu != gpu_) {
        gpu_ = std::move(gpu);
        for (Rail& rail : rails_) {
            rail.distance = distance_to(*rail.port.context->device, gpu_);
        }
    }
}

}  // namespace vrdma::verbs
