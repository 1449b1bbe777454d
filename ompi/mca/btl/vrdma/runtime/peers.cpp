// Meeting a peer: its address, its lane, and what the user is told if it gets none.
#include "openmpi/messages.hpp"
#include "openmpi/modex.hpp"
#include "openmpi/other_btls.hpp"
#include "openmpi/parameters.hpp"
#include "runtime/runtime.hpp"
#include "runtime/sockets.hpp"

namespace vrdma::mca {
namespace {

/// Counts that a new peer gets no lane or not the one that its place should give.
/// Returns whether it is on this node, and yet shares no memory with us.
bool note_lane(opal_process_name_t name, const Peer* peer, bool runs_vrdma) {
    const Services& services = runtime->transport.services();
    const bool is_shut_off =
        runs_vrdma && services.settings.shm_lane &&
        (peer == nullptr || !peer->lane.traits.is_local) &&
        OPAL_PROC_ON_LOCAL_NODE(opal_proc_for_name(name)->proc_flags);  // NOLINT
    const std::scoped_lock guard(runtime->transport.lock());
    services.counters.peers_without_lane += peer == nullptr && !runtime->may_use_tcp ? 1 : 0;
    if (is_shut_off) {
        services.listener.fall_back("shared memory: a rank of this node is in another container");
    }
    return is_shut_off;
}

/// Asks the launcher for a peer's address, and chooses its lane.
Peer* meet_peer(opal_process_name_t name) {
    const PeerId id = id_of(name);
    std::vector<std::byte> address;
    if (id == id_of(OPAL_PROC_MY_NAME)) {
        const Address mine = runtime->transport.lanes().address();
        address.assign(encode(mine).begin(), encode(mine).end());
    } else {
        address = look_up_address(name);
    }
    try {
        Peer* peer = address.empty() ? nullptr : runtime->transport.add_peer(id, address);
        if (peer != nullptr) {
            note_lane(name, peer, true);
            log(peer_name(id) + " is on the " + peer->lane.name + " lane");
            if (peer->max_message < runtime->transport.services().settings.max_message) {
                lower_limits(peer->max_message);
            }
            return peer;
        }
    } catch (const Error& error) {
        // A server outlives a client that it cannot serve: the call that met it gets the error.
        if (name.jobid == OPAL_PROC_MY_NAME.jobid && is_wanted()) {
            stop_job(text_of(about(id, error.notice())));
        }
        warn(about(id, error.notice()));
        return nullptr;
    }
    const std::string why = address.empty() ? "the peer does not run vrdma"
                                            : runtime->transport.lanes().why_not(address);
    log("no lane to " + peer_name(id) + ": " + why);
    const bool is_shut_off = note_lane(name, nullptr, !address.empty());
    if (runtime->may_use_tcp && !address.empty()) {
        return nullptr;
    }
    if (is_shut_off) {
        if (is_wanted() && !other_btls_are_named()) {
            warn(about(id, {"other-container", {}}));
        }
    } else if (is_wanted() || (!address.empty() && runtime->transport.lanes().has_verbs())) {
        warn(about(id, {"unreachable", {why}}));
    }
    return nullptr;
}

Peer* meet_by_tcp(opal_process_name_t name) {
    const std::vector<std::byte> published = look_up_address(name);
    const auto address = decode<Address>(published);
    if (!address || address->version != wire_version || address->matches == 0) {
        return nullptr;  // meet_peer() has said why
    }
    const Lanes& lanes = runtime->transport.lanes();
    const std::string why = lanes.why_not(published);
    Peer* peer = nullptr;
    try {
        if (auto socket = socket_to(id_of(name))) {
            peer = &runtime->transport.add_peer(id_of(name), *address, std::move(socket));
        }
    } catch (const std::system_error& error) {
        warn({"no-start", {error.what()}});
    }
    if (peer == nullptr) {
        warn(about(id_of(name), {"unreachable", {why + ", and Open MPI's TCP has no route"}}));
    } else if (!lanes.has_verbs() || address->verbs.port_count > 0) {
        warn(about(peer->id, {"slow-way", {why}}));  // only the host that is to blame speaks
    }
    return peer;
}

Peer* find_or_meet(opal_process_name_t name) {
    const PeerId id = id_of(name);
    std::unique_lock guard(runtime->transport.lock());
    Peer* peer = runtime->transport.find_peer(id);
    if (peer != nullptr || runtime->without_lane.contains(id)) {
        return peer;
    }
    guard.unlock();
    peer = meet_peer(name);
    guard.lock();
    if (peer == nullptr) {
        runtime->without_lane.insert(id);
    }
    return peer;
}

}  // namespace

Peer* find_peer(opal_process_name_t name) {
    Peer* peer = find_or_meet(name);
    return peer != nullptr || !runtime->may_use_tcp ? peer : meet_by_tcp(name);
}

Peer* find_peer_without_tcp(opal_process_name_t name) {
    Peer* peer = find_or_meet(name);
    return peer != nullptr && &peer->lane != runtime->transport.lanes().tcp() ? peer : nullptr;
}

}  // namespace vrdma::mca
