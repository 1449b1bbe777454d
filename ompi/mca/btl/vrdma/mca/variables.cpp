#include "mca/variables.hpp"

#include <vector>

#include "mca/messages.hpp"

namespace vrdma::mca {
namespace {

std::vector<std::pair<std::string, const std::uint64_t*>> variables;

}  // namespace

void log_variables() {
    std::string line = "counted";
    for (const auto& [name, value] : variables) {
        line += *value != 0 ? ' ' + name + '=' + std::to_string(*value) : "";
    }
    log(line);
}

void register_variables(const mca_base_component_t& component, Counters& counters) {
    variables.clear();
    // Not MPI_T's "counter" class, which reads as the change since a handle was made.
    const auto add = [&](const std::string& name, std::uint64_t& value, const std::string& help) {
        variables.emplace_back(name, &value);
        mca_base_component_pvar_register(
            &component, name.c_str(), help.c_str(), OPAL_INFO_LVL_5, MCA_BASE_PVAR_CLASS_SIZE,
            MCA_BASE_VAR_TYPE_UNSIGNED_LONG, nullptr, MCA_BASE_VAR_BIND_NO_OBJECT,
            mca_base_pvar_flag_t(MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS),
            nullptr, nullptr, nullptr, &value);
    };
    const auto add_lane = [&](const std::string& name, LaneCounters& lane) {
        const std::string where = " on the " + name + " lane";
        add(name + "_messages", lane.messages,
            "Messages sent" + where + ", protocol ones included");
        add(name + "_message_bytes", lane.message_bytes, "Bytes, with headers, of those" + where);
        add(name + "_direct_bytes", lane.direct_bytes,
            "Bytes that this rank read or wrote in one copy" + where);
        add(name + "_staged_bytes", lane.staged_bytes,
            "Bytes that this rank received through bounce buffers" + where);
        add(name + "_one_sided", lane.one_sided,
            "Puts, gets and atomic operations that this rank made on windows" + where);
    };
    add_lane("self", counters.self);
    add_lane("shm", counters.shm);
    add_lane("verbs", counters.verbs);
    add("backlogged", counters.backlogged, "Messages that had to wait for room or a connection");
    add("bounce_bytes", counters.bounce_bytes, "Bounce memory that transfers hold now");
    add("bounce_peak", counters.bounce_peak, "The most bounce memory that transfers have held");
    add("registrations", counters.registrations,
        "Ranges of the program's memory registered with verbs, that is, misses of the cache");
    add("connections", counters.connections, "Verbs connections made, replacements included");
    add("failures", counters.failures, "Verbs connections that failed");
    add("replays", counters.replays, "Packets sent again after a connection failed");
    add("duplicates", counters.duplicates, "Replayed packets dropped because they had arrived");
}

}  // namespace vrdma::mca
