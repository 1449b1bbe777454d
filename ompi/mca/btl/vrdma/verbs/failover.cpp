// The verbs lane's connections coming and going, and traffic moving between them.
#include <utility>

#include "verbs/verbs_lane.hpp"

namespace vrdma::verbs {
namespace {

// With fewer, a long wait may be ours: time passes outside MPI, too.
constexpr unsigned failures_to_give_up = 3;
// A connection that lasted this long is not held against its path.
constexpr Millis ripe_age(30'000);

}  // namespace

void VerbsLane::read_news() noexcept {
    for (News& news : connector_.take_news()) {
        if (news.kind == News::Kind::port_down) {
            on_rail_down(rails_[news.index], "the port is down");
        } else if (news.kind == News::Kind::port_up) {
            rails_[news.index].down = false;
            services_.listener.log(rails_[news.index].port.name + " is active again");
        } else if (news.kind == News::Kind::device_gone) {
            break_down(rails_[news.index], "the device has failed or was removed");
        } else {
            on_peer_news(news);
        }
    }
}

void VerbsLane::on_peer_news(News& news) noexcept {
    Remote& remote = peers_.try_emplace(news.peer, *this, news.peer, news.card).first->second;
    Conversation& talk = conversation(remote);
    if (news.kind == News::Kind::lost) {
        give_up(remote, news.text);
    } else if (news.kind == News::Kind::left) {
        remote.left = true;
        if (!talk.rdma.idle()) {
            probe(remote);
        }
        stop_talking(remote);
    } else if (news.index < talk.paths.size()) {
        on_route_news(remote, talk.paths[news.index], std::move(news.state));
    }
}

void VerbsLane::on_route_news(Remote& remote, Path& path, RouteState state) noexcept {
    path.peer_epoch = state.peer_epoch;
    if (state.connection != path.connection) {
        retire(remote, path);
    }
    if (state.connection && !path.connection && state.connection->epoch > path.dead_epoch) {
        path.connection = std::move(state.connection);
        for (const Qp* qp : {&path.connection->messages, &path.connection->rdma}) {
            holders_[qp_key(path.rail, (*qp)->qp_num)] = {&remote, path.connection.get()};
        }
    }
    if (remote.lost || path.rail.gone) {
        retire(remote, path);
    } else if (state.usable && path.connection && !path.usable) {
        path.usable = true;
        path.failure = nullptr;
        path.changed = now();
        path.rail.warned = path.rail.warned && path.dead_epoch == 0;
        ++services_.counters.connections;
        services_.listener.log("connected to " + peer_name(remote.id) + " from " + name_of(path));
    }
    steer(*remote.talk);
    watch(remote);
}

/// Messages go back to a better path only when none is under way, so that none need be replayed.
void VerbsLane::steer(Conversation& talk) noexcept {
    talk.paths.weigh();
    const Path* best = talk.paths.best();
    MessageQueue& messages = talk.messages;
    if (best != nullptr && best->connection.get() != messages.connection() &&
        (messages.connection() == nullptr || !messages.awaits_acknowledgement())) {
        services_.counters.replays += messages.attach(best->connection.get());
    }
    talk.rdma.reroute();
}

void VerbsLane::retire(Remote& remote, Path& path) noexcept {
    Conversation& talk = *remote.talk;
    if (!path.connection) {
        return;
    }
    if (std::exchange(path.usable, false)) {
        path.strikes = now() - path.changed < ripe_age ? path.strikes + 1 : 1;
        path.changed = now();
        services_.counters.failures += remote.left ? 0 : 1;
    }
    if (talk.messages.connection() == path.connection.get()) {
        talk.messages.attach(nullptr);
    }
    path.dead_epoch = path.connection->epoch;
    ++talk.retired;
    retired_.push_back({&remote, std::move(path.connection), now()});
}

void VerbsLane::on_failure(Remote& remote, const Connection& connection,
                           ibv_wc_status status) noexcept {
    Path& path = remote.talk->paths[connection.route];
    if (path.connection.get() == &connection && connector_.has_news()) {
        read_news();  // it may tell that the peer has left, which is no failure
    }
    if (path.connection.get() == &connection) {
        if (status == IBV_WC_RETRY_EXC_ERR) {
            warn_of(remote, path, "packets get no answer");
        }
        path.failure = ibv_wc_status_str(status);
        reconnect(remote, path, path.failure);
    }
}

void VerbsLane::warn_of(const Remote& remote, const Path& path, const std::string& cause) noexcept {
    if (!std::exchange(path.rail.warned, true)) {
        services_.listener.warn({"rail-down", {name_of(path), cause}, remote.id});
    }
}

void VerbsLane::reconnect(Remote& remote, Path& path, const std::string& cause) noexcept {
    Conversation& talk = *remote.talk;
    if (talk.failures++ == 0 || talk.headway() != talk.headway_at_failure) {
        talk.failures = 1;
        talk.failing_since = now();
        talk.headway_at_failure = talk.headway();
    }
    if (talk.failures >= failures_to_give_up * talk.paths.size() &&
        now() - talk.failing_since >= services_.settings.peer_timeout) {
        give_up(remote, "connections are made but carry no data (" + cause +
                            "), as when a switch drops packets of full size");
        return;
    }
    renew(remote, path, cause);
}

void VerbsLane::renew(Remote& remote, Path& path, const std::string& cause) noexcept {
    services_.listener.log("connection to " + peer_name(remote.id) + " from " + name_of(path) +
                           " failed (" + cause + "); making a new one");
    connector_.renew(remote.id, path.connection->route, path.connection->epoch);
    retire(remote, path);
    steer(*remote.talk);
    watch(remote);
}

void VerbsLane::on_rail_down(Rail& rail, const std::string& cause) noexcept {
    rail.down = true;
    services_.listener.log(rail.port.name + ": " + cause);
    for (auto& [id, remote] : peers_) {
        if (!remote.talk || remote.left || remote.lost) {
            continue;
        }
        for (Path& path : remote.talk->paths) {
            if (&path.rail != &rail || (!path.connection && path.dead_epoch == 0)) {
                continue;
            }
            warn_of(remote, path, cause);
            // One with RDMA in flight is left to its retries, which may yet save an atomic
            // operation.
            if (path.connection && (rail.gone || path.connection->in_flight.empty())) {
                renew(remote, path, cause);
            }
        }
    }
}

/// The rail is given up for good. Its completions may never come, so upkeep() makes them up.
void VerbsLane::break_down(Rail& rail, const std::string& cause) noexcept {
    if (rail.gone.exchange(true)) {
        return;
    }
    services_.registry.drop_domain(rail.index);
    on_rail_down(rail, cause);
    if (!holders_.empty() &&
        std::ranges::all_of(rails_, [](const Rail& each) { return each.gone.load(); })) {
        services_.listener.fail({"device-failed", {rail.port.name, cause}});
    }
}

void VerbsLane::give_up(Remote& remote, const std::string& cause) noexcept {
    services_.listener.lose(remote, {"remote-lost",
                                     {remote.talk->paths.names(), cause,
                                      std::to_string(services_.settings.peer_timeout.count())}});
    connector_.drop(remote.id);
    stop_talking(remote);
}

void VerbsLane::stop_talking(Remote& remote) noexcept {
    Conversation& talk = *remote.talk;
    for (Path& path : talk.paths) {
        retire(remote, path);
    }
    talk.messages.discard();
    talk.rdma.abandon();
    watch(remote);  // until it can be forgotten
}

}  // namespace vrdma::verbs
