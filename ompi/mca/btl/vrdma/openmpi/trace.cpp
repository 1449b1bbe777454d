#include "openmpi/trace.hpp"

#include <chrono>

#include "openmpi/modex.hpp"

namespace vrdma::mca {
namespace {

/// ob1's names for its messages, in the order of their tags.
constexpr std::array names{"MATCH", "RNDV", "RGET", "ACK", "NACK",
                           "FRAG",  "GET",  "PUT",  "FIN", "CID"};
// The first three are matched, and have the program's tag at this place in their header.
constexpr std::size_t matched_kinds = 3;
constexpr std::size_t tag_offset = 8;

std::string describe(Tag tag, Bytes head, std::size_t size) {
    const std::size_t kind = tag - (MCA_BTL_TAG_PML + 1U);
    std::string text = kind < names.size() ? names.at(kind) : "message " + std::to_string(tag);
    text += " (";
    if (kind < matched_kinds && head.size() >= tag_offset + sizeof(int)) {
        text += "tag " + std::to_string(*decode<int>(head.subspan(tag_offset, sizeof(int)))) + ", ";
    }
    return text + std::to_string(size) + " bytes)";
}

}  // namespace

bool wants_trace() {
    return opal_output_get_verbosity(opal_btl_base_framework.framework_output) >=
           MCA_BASE_VERBOSE_TRACE;
}

void trace(const Peer& peer, const std::string& step, std::chrono::system_clock::time_point when) {
    // The launcher mixes the ranks' lines. Sorting by this puts them in order.
    const std::chrono::duration<double> time = when.time_since_epoch();
    const opal_process_name_t me = OPAL_PROC_MY_NAME;
    const opal_process_name_t other = name_of(peer.id);
    const std::string whom =
        other.jobid == me.jobid ? "rank " + std::to_string(other.vpid) : peer_name(peer.id);
    opal_output(opal_btl_base_framework.framework_output, "btl vrdma: %.6f rank %u %s %s on %s",
                time.count(), me.vpid, step.c_str(), whom.c_str(), peer.lane.name);
}

void trace_send(const Peer& to, Tag tag, Bytes head, std::size_t size) {
    trace(to, "sends " + describe(tag, head, size) + " to");
}

void trace_arrival(const Peer& from, Tag tag, Bytes message) {
    trace(from, "gets " + describe(tag, message, message.size()) + " from");
}

}  // namespace vrdma::mca
