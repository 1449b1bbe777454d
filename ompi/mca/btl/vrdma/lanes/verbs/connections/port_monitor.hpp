// The control thread follows this host's ports: it keeps the address true, and finds new rails.
#pragma once

#include "lanes/verbs/connections/handshake.hpp"

namespace vrdma::verbs {

class PortMonitor {
  public:
    /// `skipped` are the ports that may yet become usable. Throws std::system_error.
    PortMonitor(ControlContext& context, const Settings& settings, std::vector<Skipped> skipped);

    /// Puts a rail's port on the address. Throws std::system_error.
    void add(ControlPort& port);
    /// Forgets changes to the address. This is for before any peer has seen it.
    void forget_changes() noexcept { moved_.reset(); }
    /// Measures the ports' distances from the GPU at that PCI address.
    void follow_gpu(const std::string& gpu);

    /// Acts on the devices' events. If the address has changed, returns the rails that have moved.
    std::optional<RailSet> service();
    [[nodiscard]] Millis due() const noexcept { return search_ ? search_->due : Millis::max(); }
    /// Those that become readable when the control thread has something to do.
    [[nodiscard]] std::vector<int> descriptors() const;

  private:
    void follow(std::vector<Skipped> skipped);
    void read_events(ControlPort& port);
    void refresh(ControlPort& port);
    /// Takes up the numbers of UD queue pairs that have been replaced.
    void renumber(const ControlPort& port);
    void update(std::size_t index, const PortAddress& address);
    void search();

    ControlContext& context_;
    const Settings& settings_;
    std::vector<Context> dormant_;  // devices of ports that are not usable
    std::optional<Retry> search_;   // for ports to add
    RailSet gone_ = 0;
    std::optional<RailSet> moved_;  // since the last service()
};

}  // namespace vrdma::verbs
