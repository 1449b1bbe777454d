#include "verbs/ports.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <sstream>

#include "core/notice.hpp"
#include "cuda_reg/text.hpp"
#include "verbs/affinity.hpp"
#include "verbs/gid.hpp"

namespace vrdma::verbs {
namespace {

struct Candidate {
    ibv_device* device;
    std::string device_name;
    unsigned number;      // 0 if the device would not open
    std::string trouble;  // empty if there is none

    [[nodiscard]] std::string name() const {
        return number == 0 ? device_name : device_name + ':' + std::to_string(number);
    }
    [[nodiscard]] bool is(const PortName& wanted) const {
        return wanted.device == cuda_reg::tidy(device_name) &&
               (wanted.port == 0 || number == 0 || wanted.port == number);
    }
    [[nodiscard]] bool in(const PortList& list) const {
        return std::ranges::any_of(list.names, [this](const PortName& name) { return is(name); });
    }
};

void append(std::string& list, const std::string& item) {
    list += (list.empty() ? "" : ", ") + item;
}

std::vector<Candidate> list_candidates(const DeviceList& devices) {
    std::vector<Candidate> candidates;
    for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device) {
        const std::string name = ibv_get_device_name(*device);
        const Context context(ibv_open_device(*device));
        ibv_device_attr limits{};
        if (!context || ibv_query_device(context.get(), &limits) != 0) {
            candidates.push_back(
                {*device, name, 0, "cannot be opened: " + std::generic_category().message(errno)});
            continue;
        }
        const bool capable = (*device)->transport_type == IBV_TRANSPORT_IB && limits.max_srq > 0;
        for (unsigned number = 1; number <= limits.phys_port_cnt; ++number) {
            candidates.push_back(
                {*device, name, number,
                 capable ? "" : "is not InfiniBand or RoCE with shared receive queues"});
        }
    }
    return candidates;
}

/// One list may serve a cluster whose nodes differ, so a single match is enough.
void require_one(const PortList& include, const std::vector<Candidate>& candidates) {
    std::string present;
    for (const Candidate& candidate : candidates) {
        if (candidate.in(include)) {
            return;
        }
        append(present, candidate.name());
    }
    throw BadParameter("if_include", include.text,
                       present.empty() ? "nothing, as this host has no RDMA device"
                                       : "a list with a device or port of this host: " + present);
}

std::string hex(std::size_t number) {
    std::ostringstream text;
    text << std::showbase << std::hex << number;
    return text.str();
}

/// Returns what is wrong with the port, if anything.
std::string join_partition(Port& port, std::size_t wanted) {
    constexpr std::size_t partition = 0x7fff;  // the top bit marks a full member
    std::string present;
    bool found = false;
    for (std::uint16_t index = 0; index < port.attributes.pkey_tbl_len; ++index) {
        __be16 entry = 0;
        ibv_query_pkey(port.context.get(), port.number, index, &entry);
        const std::size_t key = be16toh(entry);
        if ((key & partition) == (wanted & partition) && (!found || key > partition)) {
            found = true;
            port.pkey_index = index;
        } else if ((key & partition) != 0) {
            append(present, hex(key));
        }
    }
    return found ? "" : "is in other partitions (" + present + ")";
}

/// Returns what is wrong with the port, if anything.
std::string open(Port& port, const Candidate& candidate, const Settings& settings) {
    port.name = candidate.name();
    port.number = static_cast<std::uint8_t>(candidate.number);
    port.context.reset(ibv_open_device(candidate.device));
    if (!port.context || ibv_query_device(port.context.get(), &port.limits) != 0 ||
        ibv_query_port(port.context.get(), port.number, &port.attributes) != 0) {
        return "cannot be queried: " + std::generic_category().message(errno);
    }
    if (port.attributes.state != IBV_PORT_ACTIVE) {
        return std::string("is not active (") + ibv_port_state_str(port.attributes.state) + ")";
    }
    if (!choose_gid(port, settings.gid_index)) {
        return "has no GID";
    }
    return settings.pkey ? join_partition(port, *settings.pkey) : "";
}

/// The rest stay in the order of their names, which is how nodes are cabled.
void keep_nearest(Survey& survey) {
    while (survey.usable.size() > max_rails) {
        const auto worst = std::max_element(
            survey.usable.rbegin(), survey.usable.rend(), [](const Port& a, const Port& b) {
                return std::pair(a.distance, -a.speed()) < std::pair(b.distance, -b.speed());
            });
        survey.skipped.push_back(
            {worst->name, "is beyond the limit of " + std::to_string(max_rails) + " ports", false});
        survey.usable.erase(std::next(worst).base());
    }
}

}  // namespace

std::uint16_t Port::speed() const noexcept {
    // Each is coded as one bit.
    constexpr std::array lanes{1, 4, 8, 12, 2};
    constexpr std::array half_gigabits{5, 10, 20, 20, 28, 50, 100, 200};
    constexpr std::uint16_t unknown = 10;
    const std::size_t width = std::countr_zero(attributes.active_width);
    const std::size_t rate = std::countr_zero(attributes.active_speed);
    return width < lanes.size() && rate < half_gigabits.size()
               ? lanes[width] * half_gigabits[rate] / 2
               : unknown;
}

ibv_ah_attr Port::path_to(const PortAddress& remote, const Settings& settings) const noexcept {
    ibv_ah_attr path{};
    path.sl = settings.service_level;
    path.port_num = number;
    path.dlid = remote.lid;
    if (is_ethernet() || (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
        path.is_global = 1;
        std::ranges::copy(remote.gid, path.grh.dgid.raw);
        path.grh.sgid_index = gid_index;
        path.grh.traffic_class = settings.traffic_class;
        path.grh.hop_limit = 64;  // the IP time to live, on a routed fabric
    }
    return path;
}

Survey survey_ports(const Settings& settings, const std::string& gpu) {
    const PortList& include = settings.if_include;
    if (!include.names.empty() && !settings.if_exclude.names.empty()) {
        throw BadParameter("if_exclude", settings.if_exclude.text,
                           "nothing, while btl_vrdma_if_include is set");
    }
    const DeviceList devices(ibv_get_device_list(nullptr));
    const std::vector<Candidate> candidates = list_candidates(devices);
    if (!include.names.empty()) {
        require_one(include, candidates);
    }

    Survey survey;
    std::string troubles;
    for (const Candidate& candidate : candidates) {
        Port port;
        std::string trouble = candidate.trouble;
        const bool left_out =
            candidate.in(settings.if_exclude) || !(include.names.empty() || candidate.in(include));
        if (left_out) {
            trouble = "is left out by btl_vrdma_if_include or btl_vrdma_if_exclude";
        } else if (trouble.empty()) {
            trouble = open(port, candidate, settings);
        }
        if (trouble.empty()) {
            port.distance = distance_to(*candidate.device, gpu);
            survey.usable.push_back(std::move(port));
        } else {
            survey.skipped.push_back({candidate.name(), trouble, !left_out});
        }
        if (include.names.empty() || candidate.in(include)) {
            append(troubles, candidate.name() + ' ' + trouble);
        }
    }
    if (survey.usable.empty() && settings.pkey && !candidates.empty()) {
        throw BadParameter("pkey", hex(*settings.pkey),
                           "auto, or the key of a usable port, but " + troubles);
    }
    if (survey.usable.empty() && !include.names.empty()) {
        throw BadParameter("if_include", include.text,
                           "a list with at least one usable port, but " + troubles);
    }
    keep_nearest(survey);
    return survey;
}

}  // namespace vrdma::verbs
