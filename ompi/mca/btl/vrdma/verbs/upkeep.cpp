// The parts of the verbs lane that are off the data path.
#include <utility>

#include "verbs/verbs_lane.hpp"

namespace vrdma::verbs {
namespace {

// Destroying a queue pair takes its completions out of the queue, and with them the receive buffers
// that they name. A device has long since written them all by this time.
constexpr Millis grace(1000);
// With fewer, a long wait may be ours: time passes outside MPI, too.
constexpr unsigned failures_to_give_up = 3;

}  // namespace

std::string VerbsLane::route_of(const Remote& remote) {
    const Connection* connection = remote.talk->connection.get();
    return connection == nullptr ? "any port"
                                 : connection->rail.port.name + " to " +
                                       to_string(remote.card.ports[connection->remote_rail]);
}

void VerbsLane::read_news() noexcept {
    for (News& news : connector_.take_news()) {
        if (news.kind == News::Kind::port_down) {
            services_.listener.warn({"port-down", {news.text}});
            continue;
        }
        if (news.kind == News::Kind::port_up) {
            services_.listener.log(news.text + " is active again");
            continue;
        }
        Remote& remote = peers_.try_emplace(news.peer, *this, news.peer, news.card).first->second;
        if (!remote.talk) {
            remote.talk = std::make_unique<Conversation>();
        }
        Conversation& talk = *remote.talk;
        if (news.kind == News::Kind::created) {
            adopt(remote, std::move(news.connection));
        } else if (news.kind == News::Kind::lost) {
            give_up(remote, news.text);
        } else if (news.kind == News::Kind::left) {
            talk.left = true;
            if (!talk.rdma.idle()) {
                probe(remote);
            }
            stop_talking(remote);
        } else if (news.connection == talk.connection && !remote.lost) {
            talk.usable = true;
            ++services_.counters.connections;
            services_.listener.log("connected to " + peer_name(remote.id) + " from " +
                                   route_of(remote));
            services_.counters.replays += talk.messages.attach(talk.connection.get());
            talk.rdma.attach(talk.connection.get());
            watch(remote);
        }
    }
}

void VerbsLane::adopt(Remote& remote, std::shared_ptr<Connection> connection) noexcept {
    retire(remote);
    for (const Qp* qp : {&connection->messages, &connection->rdma}) {
        holders_[qp_key(connection->rail, (*qp)->qp_num)] = {&remote, connection.get()};
    }
    remote.talk->connection = std::move(connection);
}

void VerbsLane::retire(Remote& remote) noexcept {
    Conversation& talk = *remote.talk;
    talk.usable = false;
    talk.messages.attach(nullptr);
    talk.rdma.attach(nullptr);
    if (talk.connection) {
        retired_.push_back({std::move(talk.connection), now()});
    }
}

void VerbsLane::reconnect(Remote& remote, const std::string& cause) noexcept {
    Conversation& talk = *remote.talk;
    if (talk.failures++ == 0 || talk.headway() != talk.headway_at_failure) {
        talk.failures = 1;
        talk.failing_since = now();
        talk.headway_at_failure = talk.headway();
    }
    if (talk.failures >= failures_to_give_up &&
        now() - talk.failing_since >= services_.settings.peer_timeout) {
        give_up(remote, "connections are made but carry no data (" + cause +
                            "), as when a switch drops packets of full size");
        return;
    }
    services_.listener.log("connection to " + peer_name(remote.id) + " from " + route_of(remote) +
                           " failed (" + cause + "); making a new one");
    connector_.connect(remote.id, remote.card, talk.connection->epoch);
    retire(remote);
}

void VerbsLane::give_up(Remote& remote, const std::string& cause) noexcept {
    services_.listener.lose(remote, {"remote-lost",
                                     {route_of(remote), cause,
                                      std::to_string(services_.settings.peer_timeout.count())}});
    connector_.drop(remote.id);
    stop_talking(remote);
}

void VerbsLane::stop_talking(Remote& remote) noexcept {
    retire(remote);
    remote.talk->messages.discard();
    remote.talk->rdma.abandon();
}

void VerbsLane::probe(Peer& peer) noexcept {
    const auto& talk = static_cast<Remote&>(peer).talk;
    if (talk && talk->left) {
        services_.listener.lose(peer, {"remote-left", {}});
    } else {
        connector_.probe(peer.id);
    }
}

void VerbsLane::break_down(const Rail& rail, const char* call) noexcept {
    if (!std::exchange(broken_, true)) {
        services_.listener.fail({"device-failed", {rail.port.name, call}});
    }
}

void VerbsLane::upkeep() noexcept {
    const bool probing = probe_ticker_.due();
    std::erase_if(watched_, [&](Remote* remote) {
        remote->talk->watched = attend(*remote, probing);
        return !remote->talk->watched;
    });
    if (!retired_.empty()) {
        bury_retired();
    }
}

/// Returns whether there is still business with the peer.
bool VerbsLane::attend(Remote& remote, bool probing) noexcept {
    Conversation& talk = *remote.talk;
    if (remote.lost || talk.left) {
        return false;
    }
    if (talk.messages.owes_acknowledgement()) {
        talk.messages.acknowledge();
    }
    talk.rdma.pump();  // the rail may have had no room
    const int refusal =
        talk.messages.refusal() != 0 ? talk.messages.refusal() : talk.rdma.refusal();
    if (refusal != 0) {
        reconnect(remote, "ibv_post_send: " + std::generic_category().message(refusal));
    }
    const bool waiting = talk.messages.awaits_acknowledgement() || !talk.rdma.idle();
    if (probing && waiting &&
        std::exchange(talk.headway_at_probe, talk.headway()) == talk.headway()) {
        probe(remote);
    }
    return waiting || talk.messages.owes_acknowledgement();
}

void VerbsLane::bury_retired() noexcept {
    std::erase_if(retired_, [this](const Retired& retired) {
        const Connection& connection = *retired.connection;
        if (now() - retired.since < grace || !connection.rail.drained() ||
            peers_.at(connection.peer).talk->rdma.uses(connection)) {
            return false;
        }
        holders_.erase(qp_key(connection.rail, connection.messages->qp_num));
        holders_.erase(qp_key(connection.rail, connection.rdma->qp_num));
        return true;
    });
}

}  // namespace vrdma::verbs
