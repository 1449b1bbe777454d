// A rail with no lane on it, for tests that play a peer's part by hand.
#pragma once

#include "lanes/verbs/ports/rails.hpp"

namespace vrdma::test {

class BareRail final : Listener {
  public:
    explicit BareRail(const Settings& settings)
        : BareRail(settings, verbs::survey_ports(settings, "").usable) {}

    cuda_reg::Registry registry;

  private:
    BareRail(const Settings& settings, std::vector<verbs::Port> ports)
        : arena_(registry, settings),
          services_{0, settings, registry, counters_, *this, arena_, alarm_, bell_},
          budget_(settings, ports),
          rails_(services_, std::move(ports), budget_) {}

    void receive(Peer&, Tag, Bytes) noexcept override {}
    bool is_writable(std::uint64_t /*address*/, std::size_t /*size*/) noexcept override {
        return false;
    }
    void lose(Peer&, Notice) noexcept override {}
    void fail(Notice) noexcept override {}
    void warn(const Notice&) noexcept override {}
    void log(const std::string&) noexcept override {}
    void fall_back(const std::string&) noexcept override {}
    void trace(const Peer&, const std::string&) noexcept override {}

    Counters counters_;
    Arena arena_;
    Alarm alarm_{false};
    Bell bell_;
    Services services_;
    verbs::Budget budget_;
    verbs::Rails rails_;

  public:
    const Services& services = services_;
    const verbs::Rails& rails = rails_;
    verbs::Rail& rail = rails_[0];
    verbs::ControlPort& port = rails_.control_ports().front();
};

}  // namespace vrdma::test
