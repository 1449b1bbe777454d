#include "engine/report.hpp"

#include <iomanip>
#include <sstream>

namespace vrdma {
namespace {

template <typename Number>
void add_row(std::ostream& out, const std::string& where, const char* path, Number count,
             Number bytes) {
    out << "  " << std::left << std::setw(16) << where << std::setw(12) << path << std::right
        << std::setw(12) << count << std::setw(18) << bytes << '\n';
}

void add_tally(std::ostream& out, const std::string& where, const char* path, Tally tally) {
    if (tally.count != 0) {
        add_row(out, where, path, tally.count, tally.bytes);
    }
}

void add_lane(std::ostream& out, const char* name, const char* direct, const LaneCounters& lane) {
    const std::array ways{direct, "staged", "IPC", "GPUDirect", "pushed"};
    add_tally(out, name, "eager", lane.messages);
    for (std::size_t way = 0; way < ways.size(); ++way) {
        add_tally(out, name, ways.at(way), lane.transfers.at(way));
    }
}

std::string hits(const CacheCounters& cache) {
    return std::to_string(cache.hits()) + " of " + std::to_string(cache.lookups);
}

}  // namespace

std::string report(const Counters& counters, std::size_t pinned_bytes) {
    std::ostringstream out;
    add_row(out, "Lane or rail", "Path", "Messages", "Bytes");
    add_lane(out, "self", "direct", counters.self);
    add_lane(out, "shm", "direct", counters.shm);
    add_lane(out, "verbs", "RDMA", counters.verbs);
    for (const RailCounters& rail : counters.rails) {
        add_tally(out, "  " + rail.port, "sends", rail.sends);
        add_tally(out, "  " + rail.port, "RDMA", rail.rdma);
    }
    out << "  Cache hits      host " << hits(counters.host_cache) << ", IPC "
        << hits(counters.ipc_cache) << ", GPUDirect " << hits(counters.gdr_cache) << '\n'
        << "  Pinned memory   " << pinned_bytes << " bytes with verbs; bounce buffers held at most "
        << counters.bounce_peak << '\n'
        << "  Stalls          " << counters.backlogged
        << " messages waited for room or a connection\n"
        << "  Connections     " << counters.connections << " made, " << counters.idle_closes
        << " closed to make room\n"
        << "  Failovers       " << counters.failures << " connections failed, " << counters.replays
        << " packets were replayed\n"
        << "  Fallbacks       " << counters.fallbacks << '\n';
    for (const auto& [reason, count] : counters.fallback_reasons) {
        out << "    " << count << " x " << reason << '\n';
    }
    return out.str();
}

}  // namespace vrdma
