#include "matching/protocols.hpp"

#include "matching/messages.hpp"

namespace vrdma::matching {
namespace {

Protocols::Row row_of(const Peer& peer, const Services& services, bool on_device, bool has_gaps) {
    const Settings& settings = services.settings;
    const std::size_t eager =
        std::min(longest_eager(settings, on_device), peer.max_message - sizeof(Synchronous));
    const bool can_be_read = on_device || (!has_gaps && settings.gets);
    const Way direct = can_be_read ? Way::read : Way::streamed;
    if (on_device || !peer.lane.traits.is_local || peer.id == services.me ||
        (can_be_read && settings.shm_path == ShmPath::cma)) {
        return {eager, eager, direct, direct};
    }
    if (!can_be_read || settings.shm_path == ShmPath::ring) {
        return {eager, Settings::longest_pushed, Way::streamed, Way::streamed};
    }
    const bool streams = processor.longest_copied_twice > Settings::longest_pushed;
    return {eager,
            std::min(processor.longest_copied_twice, Settings::longest_pushed),
            streams ? Way::streamed : Way::read,
            Way::read,
            !processor.has_fast_string_copy,
            streams};
}

}  // namespace

std::size_t longest_eager(const Settings& settings, bool on_device) noexcept {
    const std::size_t limit = std::min(
        settings.max_message, on_device ? settings.device_eager_limit : settings.eager_limit);
    return limit - std::min(limit, sizeof(Synchronous));
}

Protocols::Protocols(const Peer& peer, const Services& services)
    : rows_{row_of(peer, services, false, false), row_of(peer, services, false, true),
            row_of(peer, services, true, false), row_of(peer, services, true, true)} {}

std::vector<std::string> Protocols::describe() const {
    constexpr std::array kinds{"host", "host with gaps", "device", "device with gaps"};
    const auto name_of = [](Way way) {
        return way == Way::read ? "read by the receiver" : "streamed";
    };
    std::vector<std::string> lines;
    for (const Row& row : rows_) {
        std::string line = std::string(kinds.at(lines.size())) + ": eager up to " +
                           std::to_string(row.longest_eager) + " bytes, ";
        if (row.longest_pushed > row.longest_eager) {
            line += "pushed up to " + std::to_string(row.longest_pushed) + ", ";
        }
        line += std::string("then ") + name_of(row.longer);
        if (row.longest_pushed > row.longest_eager && row.unattended == Way::read) {
            line += "; read in a burst";
            line += row.reads_on_shared_core ? ", on a shared core" : "";
            line += row.asks_chooser ? ", or if that proves faster" : "";
        }
        lines.push_back(std::move(line));
    }
    return lines;
}

}  // namespace vrdma::matching
