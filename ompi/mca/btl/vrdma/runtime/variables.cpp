#include "runtime/variables.hpp"

#include <deque>
#include <functional>

#include "openmpi/messages.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::mca {
namespace {

struct Variable {
    std::string name;
    std::string help;
    std::function<std::uint64_t()> read;
};

std::deque<Variable> variables;

void add(const std::string& name, const std::uint64_t& value, const std::string& help) {
    variables.push_back({name, help, [&value] { return value; }});
}

void add_lane(const std::string& name, LaneCounters& lane) {
    const std::string where = " on the " + name + " lane";
    const auto add_way = [&](const std::string& way, const Tally& tally, const std::string& how) {
        add(name + '_' + way + "_transfers", tally.count,
            "Transfers that this rank " + how + where);
        add(name + '_' + way + "_bytes", tally.bytes, "Bytes that this rank " + how + where);
    };
    add(name + "_messages", lane.messages.count,
        "Messages sent" + where + ", protocol ones included");
    add(name + "_message_bytes", lane.messages.bytes, "Bytes, with headers, of those" + where);
    add_way("direct", lane[TransferPath::direct], "read or wrote in one copy of host memory");
    add_way("staged", lane[TransferPath::staged], "received through bounce buffers");
    add_way("pushed", lane[TransferPath::pushed],
            "received, under pml/vrdma, as a row of messages");
    if (name == "verbs") {
        add_way("gdr", lane[TransferPath::gdr], "read or wrote by GPUDirect RDMA");
    } else {
        add_way("ipc", lane[TransferPath::ipc], "copied straight from GPU to GPU");
    }
    add(name + "_one_sided", lane.one_sided,
        "Puts, gets and atomic operations that this rank made on windows" + where);
}

void add_rail(std::size_t index, const RailCounters& rail) {
    const std::string name = "rail" + std::to_string(index);
    const std::string where = " on this rank's port number " + std::to_string(index);
    add(name + "_sends", rail.sends.count, "Sends posted" + where);
    add(name + "_send_bytes", rail.sends.bytes, "Bytes of the sends posted" + where);
    add(name + "_rdmas", rail.rdma.count, "Reads, writes and atomic operations posted" + where);
    add(name + "_rdma_bytes", rail.rdma.bytes, "Bytes of the RDMA requests posted" + where);
    add(name + "_completions", rail.completions, "Completions taken" + where);
}

void add_cache(const std::string& name, const std::string& misses, const CacheCounters& cache,
               const std::string& what, const std::string& memory) {
    add(misses, cache.misses, what + " misses for " + memory);
    variables.push_back(
        {name + "_cache_hits", what + " hits for " + memory, [&cache] { return cache.hits(); }});
}

void list_variables(Counters& counters) {
    add_lane("self", counters.self);
    add_lane("shm", counters.shm);
    add_lane("verbs", counters.verbs);
    add_lane("tcp", counters.tcp);
    for (std::size_t index = 0; index < max_rails; ++index) {
        add_rail(index, counters.rails.at(index));
    }
    add_cache("host", "registrations", counters.host_cache, "Registration cache", "host memory");
    add_cache("ipc", "ipc_opens", counters.ipc_cache, "CUDA IPC cache", "peers' device memory");
    add_cache("gdr", "gdr_registrations", counters.gdr_cache, "Registration cache",
              "device memory");
    add("ipc_handles", counters.ipc_handles, "Peers' device allocations that are open now");
    variables.push_back({"pinned_bytes", "Host memory that is pinned with verbs now",
                         [] { return runtime != nullptr ? runtime->registry.pinned() : 0; }});
    add("backlogged", counters.backlogged, "Messages that had to wait for room or a connection");
    add("unmatched_bytes", counters.unmatched_bytes,
        "Memory that messages with no receive hold now, under pml/vrdma");
    add("unmatched_peak", counters.unmatched_peak, "Peak memory of unmatched messages");
    add("loans", counters.loans, "Times that a sender was let past btl_vrdma_unmatched_limit");
    add("background_steps", counters.background_steps,
        "Messages and steps of transfers that the background thread has dealt with");
    add("collectives_run", counters.collectives,
        "Collective operations that vrdma has run to their end");
    add("gpu_launches", counters.gpu_launches,
        "Chunks that vrdma's GPU kernel has packed, unpacked or reduced for transfers");
    add("bounce_bytes", counters.bounce_bytes, "Bounce memory that transfers hold now");
    add("bounce_peak", counters.bounce_peak, "The most bounce memory that transfers have held");
    add("datagrams", counters.datagrams, "Messages that went as datagrams, with no connection");
    add("connections", counters.connections, "Verbs connections made, replacements included");
    add("queue_pairs", counters.queue_pairs, "Queue pairs of verbs connections that exist now");
    add("idle_closes", counters.idle_closes,
        "Idle verbs connections closed to make room for others");
    add("failures", counters.failures, "Verbs connections that failed");
    add("replays", counters.replays,
        "Packets sent again after a connection failed or a datagram got no answer");
    add("duplicates", counters.duplicates, "Replayed packets dropped because they had arrived");
    add("fallbacks", counters.fallbacks, "Times that a faster path was on, and could not be used");
}

int read_variable(const mca_base_pvar_t* variable, void* value, void* /*object*/) noexcept {
    const auto guard =
        runtime != nullptr ? std::unique_lock(runtime->transport.lock()) : std::unique_lock<Lock>();
    *static_cast<unsigned long*>(value) = static_cast<const Variable*>(variable->ctx)->read();
    return OPAL_SUCCESS;
}

}  // namespace

Counters& counters() {
    static auto* const counters = new Counters;
    return *counters;
}

void log_variables() {
    std::string line = "counted";
    for (const Variable& variable : variables) {
        const std::uint64_t value = variable.read();
        line += value != 0 ? ' ' + variable.name + '=' + std::to_string(value) : "";
    }
    log(line);
}

void register_variables(const mca_base_component_t& component) {
    if (variables.empty()) {
        list_variables(counters());
    }
    for (Variable& variable : variables) {
        // Not MPI_T's "counter" class, which reads as the change since a handle was made.
        mca_base_component_pvar_register(
            &component, variable.name.c_str(), variable.help.c_str(), OPAL_INFO_LVL_5,
            MCA_BASE_PVAR_CLASS_SIZE, MCA_BASE_VAR_TYPE_UNSIGNED_LONG, nullptr,
            MCA_BASE_VAR_BIND_NO_OBJECT,
            mca_base_pvar_flag_t(MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS),
            read_variable, nullptr, nullptr, &variable);
    }
}

}  // namespace vrdma::mca
