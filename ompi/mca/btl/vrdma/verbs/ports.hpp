// Finding the ports to use.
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
    bool roce_v2 = false;
    std::uint8_t subnet_bits = 0;
    std::uint16_t pkey_index = 0;
    std::uint8_t distance = 0;

    [[nodiscard]] bool is_ethernet() const noexcept {
        return attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    }
    [[nodiscard]] bool has_atomics() const noexcept { return limits.atomic_cap != IBV_ATOMIC_NONE; }
    /// `wanted`, or as many work requests as a queue of this device holds.
    [[nodiscard]] unsigned queue_depth(int wanted) const noexcept {
        return std::min(wanted, limits.max_qp_wr);
    }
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
};

struct Survey {
    std::vector<Port> usable;  // at most max_rails, the nearest if there are more
    std::vector<Skipped> skipped;
};

/// `gpu` is a PCI address, or empty. A machine with no RDMA support gives an empty survey.
/// Throws BadParameter.
Survey survey_ports(const Settings& settings, const std::string& gpu);

}  // namespace vrdma::verbs
