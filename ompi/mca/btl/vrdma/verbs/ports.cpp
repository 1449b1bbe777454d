#include "verbs/ports.hpp"

#include <algorithm>
#include <optional>

#include "core/notice.hpp"
#include "cuda_reg/text.hpp"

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

void require_present(const char* parameter, const PortList& list,
                     const std::vector<Candidate>& candidates) {
    for (const PortName& wanted : list.names) {
        if (std::ranges::none_of(candidates, [&](const Candidate& c) { return c.is(wanted); })) {
            std::string present;
            for (const Candidate& candidate : candidates) {
                append(present, candidate.name());
            }
            throw BadParameter(parameter, list.text,
                               present.empty() ? "nothing, as this host has no RDMA device"
                                               : "devices or ports of this host: " + present);
        }
    }
}

/// False if the port has no GID.
bool choose_gid(Port& port, std::optional<std::size_t> wanted) {
    int best = -1;
    std::string present;
    for (int index = 0; index < std::min(port.attributes.gid_tbl_len, UINT8_MAX + 1); ++index) {
        ibv_gid_entry entry{};
        if (ibv_query_gid_ex(port.context.get(), port.number, index, &entry, 0) != 0) {
            continue;  // a hole
        }
        Gid gid;
        std::ranges::copy(entry.gid.raw, gid.begin());
        append(present, std::to_string(index));
        const int merit = (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 4 : 0) +
                          (is_link_local(gid) ? 0 : 2) + (is_ipv4(gid) ? 1 : 0);
        if (wanted ? *wanted == static_cast<std::size_t>(index) : merit > best) {
            best = merit;
            port.gid_index = static_cast<std::uint8_t>(index);
            port.gid = gid;
        }
    }
    if (wanted && best < 0) {
        throw BadParameter("gid_index", std::to_string(*wanted),
                           "auto, or an index in use on " + port.name + ": " + present);
    }
    return best >= 0;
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
    return choose_gid(port, settings.gid_index) ? "" : "has no GID";
}

}  // namespace

ibv_ah_attr Port::path_to(const PortAddress& remote) const noexcept {
    ibv_ah_attr path{};
    path.port_num = number;
    path.dlid = remote.lid;
    if (is_ethernet() || (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
        path.is_global = 1;
        std::ranges::copy(remote.gid, path.grh.dgid.raw);
        path.grh.sgid_index = gid_index;
        path.grh.hop_limit = 64;  // the IP time to live, on a routed fabric
    }
    return path;
}

Survey survey_ports(const Settings& settings) {
    const PortList& include = settings.if_include;
    if (!include.names.empty() && !settings.if_exclude.names.empty()) {
        throw BadParameter("if_exclude", settings.if_exclude.text,
                           "nothing, while btl_vrdma_if_include is set");
    }
    const DeviceList devices(ibv_get_device_list(nullptr));
    const std::vector<Candidate> candidates = list_candidates(devices);
    require_present("if_include", include, candidates);
    require_present("if_exclude", settings.if_exclude, candidates);

    Survey survey;
    std::string troubles;
    for (const Candidate& candidate : candidates) {
        Port port;
        std::string trouble = candidate.trouble;
        if (candidate.in(settings.if_exclude) ||
            !(include.names.empty() || candidate.in(include))) {
            trouble = "is left out by btl_vrdma_if_include or btl_vrdma_if_exclude";
        } else if (survey.usable.size() == max_rails) {
            trouble = "is beyond the limit of " + std::to_string(max_rails) + " ports";
        } else if (trouble.empty()) {
            trouble = open(port, candidate, settings);
        }
        if (trouble.empty()) {
            survey.usable.push_back(std::move(port));
        } else {
            survey.skipped.push_back(candidate.name() + ' ' + trouble);
        }
        if (candidate.in(include)) {
            append(troubles, candidate.name() + ' ' + trouble);
        }
    }
    if (survey.usable.empty() && !include.names.empty()) {
        throw BadParameter("if_include", include.text,
                           "a list with at least one usable port, but " + troubles);
    }
    return survey;
}

}  // namespace vrdma::verbs
