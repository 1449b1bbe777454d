// The rails of a process. While they live, the registry pins memory for them.
#pragma once

#include <list>
#include <memory>

#include "lanes/verbs/ports/budget.hpp"
#include "lanes/verbs/ports/control_port.hpp"

namespace vrdma::verbs {

class Rails {
  public:
    /// A port that cannot be set up is left out, with a warning. If all are, throws
    /// std::system_error.
    Rails(const Services& services, std::vector<Port> ports, const Budget& budget);

    /// Opens a rail at the next index, or in place of one that is gone. Null if there is no such
    /// index. Throws std::system_error.
    ControlPort* add(Port port);

    Rail& operator[](std::size_t index) const noexcept { return *current_[index]; }
    [[nodiscard]] auto begin() const noexcept { return current_.begin(); }
    [[nodiscard]] auto end() const noexcept { return current_.end(); }
    [[nodiscard]] std::size_t size() const noexcept { return current_.size(); }
    /// The control thread's ends of the rails, which only it may use once it has started.
    [[nodiscard]] std::list<ControlPort>& control_ports() noexcept { return control_ports_; }

  private:
    struct Withdraw {
        void operator()(cuda_reg::Registry* registry) const noexcept { registry->set_domains({}); }
    };

    const Services& services_;
    const Budget& budget_;
    std::unique_ptr<cuda_reg::Registry, Withdraw> registry_;
    /// A rail that is gone stays in this list, as registrations may still use its protection
    /// domain.
    std::list<Rail> all_;
    std::list<DatagramPort> message_ports_;
    std::list<ControlPort> control_ports_;
    std::vector<Rail*> current_;
};

}  // namespace vrdma::verbs
