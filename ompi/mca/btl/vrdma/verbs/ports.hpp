// Finding the ports to use, and the GID on each.
#pragma once

#include <string>
#include <vector>

#include "core/settings.hpp"
#include "verbs/address.hpp"
#include "verbs/handles.hpp"

namespace vrdma::verbs {

struct Port {
    std::string name;  // device:number
    Context context;
    std::uint8_t number = 0;
    ibv_device_attr limits{};
    ibv_port_attr attributes{};
    std::uint8_t gid_index = 0;
    Gid gid{};

    [[nodiscard]] bool is_ethernet() const noexcept {
        return attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    }
    /// The way from here to `remote`.
    [[nodiscard]] ibv_ah_attr path_to(const PortAddress& remote) const noexcept;
};

struct Survey {
    std::vector<Port> usable;          // at most max_rails
    std::vector<std::string> skipped;  // each with its reason
};

/// A machine with no RDMA support gives an empty survey. Throws BadParameter.
Survey survey_ports(const Settings& settings);

}  // namespace vrdma::verbs
