// Finding the ports to use.
#pragma once

#include <string>
#include <vector>

#include "core/settings.hpp"
#include "lanes/verbs/ports/address.hpp"
#include "lanes/verbs/ports/handles.hpp"

namespace vrdma::verbs {

struct Port {
    std::string name;  // device:number
    Context context;
    std::uint8_t number = 0;
    ibv_device_attr limits{};
    ibv_port_attr attributes{};
    std::uint8_t gid_index = 0;
    Gid gid{};
    Gid first_gid{};  // the one that peers got from the launcher
    bool roce_v2 = false;
    std::uint8_t subnet_bits = 0;
    std::uint16_t pkey_index = 0;
    std::uint8_t traffic_class = 0;
    std::uint8_t distance = 0;
    std::uint8_t members = 1;  // of its bond
    std::uint8_t ordinal = 0;  // among the ports of this host

    [[nodiscard]] bool is_ethernet() const noexcept {
        return attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    }
    /// Reads the port's state, address and partition. Returns what is wrong with it, if anything.
    /// Throws BadParameter.
    std::string refresh(const Settings& settings);
    /// The port's address, without the numbers of its queue pairs.
    [[nodiscard]] PortAddress address() const noexcept;
    /// Gigabits a second.
    [[nodiscard]] std::uint16_t speed() const noexcept;
    /// The way from here to `remote`.
    [[nodiscard]] ibv_ah_attr path_to(const PortAddress& remote,
                                      const Settings& settings) const noexcept;
};

struct Skipped {
    std::string name;
    std::string why;  // follows the name in a sentence
    bool faulty;      // as against left out on purpose
    Context context;  // of a faulty one, which may tell of its repair
};

struct Survey {
    std::vector<Port> usable;  // at most max_rails, the nearest if there are more
    std::vector<Skipped> skipped;
};

/// `gpu` is a PCI address, or empty. A machine with no RDMA support gives an empty survey.
/// Throws BadParameter.
Survey survey_ports(const Settings& settings, const std::string& gpu);

}  // namespace vrdma::verbs
