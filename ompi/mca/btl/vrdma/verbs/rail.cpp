#include "verbs/rail.hpp"

#include <algorithm>

#include "core/sized_pools.hpp"
#include "verbs/budget.hpp"

namespace vrdma::verbs {
namespace {

/// The receives and the RDMA requests each get at most a quarter of the completion queue.
std::size_t within_completions(const Port& port, std::size_t wanted) {
    return std::min<std::size_t>(wanted, port.limits.max_cqe / 4);
}

/// When queue pairs fail, every request still in them completes, signalled or not.
int completion_count(const Rail& rail, std::size_t receives) {
    constexpr std::size_t acknowledgements = 1024;
    const std::size_t wanted =
        receives + SizedPools::max_buffers + rail.max_rdma + acknowledgements;
    return std::min(static_cast<int>(wanted), rail.port.limits.max_cqe);
}

}  // namespace

Rail::Rail(Port its_port, std::uint8_t its_index, const Settings& its_settings,
           RailCounters& its_counters)
    : port(std::move(its_port)),
      index(its_index),
      settings(its_settings),
      counters(its_counters),
      max_rdma(within_completions(port, 512)),
      pd(made("ibv_alloc_pd", ibv_alloc_pd(port.context.get()))),
      distance(port.distance) {
    counters.port = port.name;
}

void Rails::Withdraw::operator()(Rails* rails) const noexcept {
    for (Rail& rail : *rails) {
        rail.receives.reset();
    }
    rails->registry_.set_domains({});
}

Rails::Rails(const Services& services, std::vector<Port> ports, const Budget& budget)
    : registry_(services.registry) {
    // Before Linux 5.12, a fork takes pinned pages from under the device unless it skips them.
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) {
        ibv_fork_init();
    }
    std::vector<ibv_pd*> domains;
    domains.reserve(ports.size());
    for (Port& port : ports) {
        domains.push_back(emplace_back(std::move(port), size(), services.settings,
                                       services.counters.rails.at(size()))
                              .pd.get());
    }
    registry_.set_domains(domains);
    registry_.set_limit(services.settings.max_registered.value_or(SIZE_MAX));
    for (Rail& rail : *this) {
        const std::size_t count = within_completions(
            rail.port,
            std::min<std::size_t>(budget.receive_buffers(), rail.port.limits.max_srq_wr));
        if (count < services.settings.receive_buffers.value_or(0)) {
            services.listener.warn({"fewer-buffers", {rail.port.name, std::to_string(count)}});
        }
        rail.completions.reset(made(
            "ibv_create_cq", ibv_create_cq(rail.port.context.get(), completion_count(rail, count),
                                           nullptr, nullptr, 0)));
        rail.receives.emplace(registry_, rail.pd.get(), rail.index, count, budget.packet_size());
        services.listener.log("using " + rail.port.name + " at " +
                              std::to_string(rail.port.speed()) + " Gb/s with GID index " +
                              std::to_string(rail.port.gid_index) + " and " +
                              std::to_string(count) + " receive buffers");
    }
}

}  // namespace vrdma::verbs
