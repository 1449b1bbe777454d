// The module's life, its peers and its errors.
#include "mca/module.hpp"

#include "mca/device_copies.hpp"
#include "mca/device_guard.hpp"
#include "mca/messages.hpp"
#include "mca/modex.hpp"
#include "mca/other_btls.hpp"
#include "mca/parameters.hpp"
#include "mca/relock.hpp"
#include "mca/reporter.hpp"
#include "mca/trace.hpp"
#include "mca/variables.hpp"

namespace vrdma::mca {

mca_btl_base_module_t module;
Runtime* runtime = nullptr;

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
    runtime->counters.peers_without_lane += peer == nullptr ? 1 : 0;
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
            if (peer->max_message < runtime->max_message) {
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
    if (note_lane(name, nullptr, !address.empty())) {
        if (is_wanted() && !other_btls_are_named()) {
            warn(about(id, {"other-container", {}}));
        }
    } else if (is_wanted() || (!address.empty() && runtime->transport.lanes().has_verbs())) {
        warn(about(id, {"unreachable", {why}}));
    }
    return nullptr;
}

}  // namespace

Peer* find_peer(opal_process_name_t name) {
    const PeerId id = id_of(name);
    std::unique_lock guard(runtime->transport.lock());
    Peer* peer = runtime->transport.lanes().find(id);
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

namespace {

int add_procs(mca_btl_base_module_t* /*module*/, std::size_t count, opal_proc_t** procs,
              mca_btl_base_endpoint_t** endpoints, opal_bitmap_t* reachable) noexcept {
    for (std::size_t i = 0; i < count; ++i) {
        endpoints[i] = endpoint_of(find_peer(procs[i]->proc_name));
        if (endpoints[i] != nullptr && reachable != nullptr) {
            opal_bitmap_set_bit(reachable, static_cast<int>(i));
        }
    }
    return OPAL_SUCCESS;
}

/// The last moment at which waiting is safe: the launcher is gone before finalize().
int del_procs(mca_btl_base_module_t* /*module*/, std::size_t count, opal_proc_t** /*procs*/,
              mca_btl_base_endpoint_t** endpoints) noexcept {
    for (mca_btl_base_endpoint_t* endpoint : std::span(endpoints, count)) {
        if (endpoint != nullptr) {
            runtime->transport.flush(peer_of(endpoint));
        }
    }
    return OPAL_SUCCESS;
}

int register_error(mca_btl_base_module_t* /*module*/,
                   mca_btl_base_module_error_cb_fn_t callback) noexcept {
    runtime->on_error = callback;
    return OPAL_SUCCESS;
}

int finalize(mca_btl_base_module_t* /*module*/) noexcept {
    stop_watching_for_bypass();
    log_variables();
    reporter::stop();
    device_guard::stop();
    delete runtime;
    runtime = nullptr;
    return OPAL_SUCCESS;
}

}  // namespace

void prepare_module(mca_btl_base_component_t& component) {
    module = {};
    module.btl_component = &component;
    module.btl_add_procs = add_procs;
    module.btl_del_procs = del_procs;
    module.btl_register_error = register_error;
    module.btl_finalize = finalize;
    module.btl_dump = mca_btl_base_dump;
    // Below self, sm and smcuda and above tcp, for jobs that leave the choice to Open MPI.
    module.btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT;
    module.btl_latency = 2;          // microseconds
    module.btl_bandwidth = 100'000;  // megabits a second
    prepare_sends();
    prepare_rdma();
}

Runtime::Runtime(Settings settings, cuda_reg::Options options, Counters& its_counters)
    : max_message(settings.max_message),
      traces(settings.trace),
      relocks(settings.osc_lock_fix &&
              Relock::is_needed_by(static_cast<const char*>(opal_version_string))),
      counters(its_counters),
      registry(std::move(options)),
      transport(id_of(OPAL_PROC_MY_NAME), std::move(settings), registry, its_counters, *this,
                opal_uses_threads),
      registrations_(registry, its_counters) {
    if (transport.lanes().has_verbs()) {
        hooks_.emplace(registrations_, transport.lanes());
        send_own_swaps_to_device();
    }
    count_start();
    publish();
    const Settings& chosen = transport.services().settings;
    if (is_wanted()) {
        device_guard::start(chosen.cuda_copies);
    }
    if (registry.gpu() != nullptr) {
        device_copies::start(chosen.cuda_copies, chosen.cuda_default_stream);
    }
    watch_for_bypass();
    reporter::start(transport);
}

void Runtime::publish() const {
    publish_address(encode(transport.lanes().address()));
}

void Runtime::fail(const Notice& why, Peer* culprit) noexcept {
    print(text_of(culprit != nullptr ? about(culprit->id, why) : why));
    reporter::on_failure();
    if (culprit != nullptr && can_outlive != nullptr && can_outlive(*culprit)) {
        return;
    }
    std::string cause = why.topic;
    for (const std::string& value : why.values) {
        cause += ": " + value;
    }
    escalate(cause, culprit);
}

void Runtime::escalate(const std::string& cause, const Peer* culprit) const noexcept {
    if (on_error == nullptr) {
        std::_Exit(EXIT_FAILURE);
    }
    std::string summary = "the vrdma BTL failed (" + cause + ')';
    on_error(&module, MCA_BTL_ERROR_FLAGS_FATAL,
             culprit != nullptr ? opal_proc_for_name(name_of(culprit->id)) : nullptr,
             summary.data());
}

void Runtime::warn(const Notice& notice) noexcept {
    mca::warn(notice);
}

void Runtime::log(const std::string& line) noexcept {
    mca::log(line);
}

void Runtime::trace(const Peer& peer, const std::string& step) noexcept {
    mca::trace(peer, step);
}

}  // namespace vrdma::mca
