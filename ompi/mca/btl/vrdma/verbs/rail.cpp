#include "verbs/rail.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "core/sized_pools.hpp"

namespace vrdma::verbs {
namespace {

std::size_t receive_count(const Settings& settings, const Port& port, std::size_t bytes_each) {
    const auto most = static_cast<std::size_t>(port.limits.max_srq_wr);
    if (!settings.receive_buffers) {
        return std::min(most, std::clamp<std::size_t>(memlock_limit() / 4 / bytes_each, 4, 512));
    }
    if (*settings.receive_buffers > most) {
        throw BadParameter("receive_buffers", std::to_string(*settings.receive_buffers),
                           "auto, or from 4 to " + std::to_string(most) + " on " + port.name);
    }
    return *settings.receive_buffers;
}

/// When queue pairs fail, every request still in them completes, signalled or not.
int completion_count(const Port& port, std::size_t receives) {
    constexpr std::size_t acknowledgements = 1024;
    const std::size_t wanted =
        receives + SizedPools::max_buffers + Rail::max_rdma + acknowledgements;
    return std::min(static_cast<int>(wanted), port.limits.max_cqe);
}

}  // namespace

std::size_t memlock_limit() noexcept {
    rlimit limit{};
    return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

Rail::Rail(Port its_port, std::uint8_t its_index)
    : port(std::move(its_port)),
      index(its_index),
      pd(made("ibv_alloc_pd", ibv_alloc_pd(port.context.get()))) {}

Rails::Rails(const Services& services, std::vector<Port> ports, std::size_t packet_size)
    : registry_(&services.registry) {
    std::vector<ibv_pd*> domains;
    domains.reserve(ports.size());
    for (Port& port : ports) {
        domains.push_back(
            emplace_back(std::move(port), static_cast<std::uint8_t>(size())).pd.get());
    }
    registry_->set_domains(domains);
    for (Rail& rail : *this) {
        // Each rail's buffers count against the limit once for every domain.
        const std::size_t count =
            receive_count(services.settings, rail.port, packet_size * size() * size());
        rail.completions.reset(
            made("ibv_create_cq",
                 ibv_create_cq(rail.port.context.get(), completion_count(rail.port, count), nullptr,
                               nullptr, 0)));
        rail.receives.emplace(*registry_, rail.pd.get(), rail.index, count, packet_size);
        services.listener.log("using " + rail.port.name + " with GID index " +
                              std::to_string(rail.port.gid_index) + " and " +
                              std::to_string(count) + " receive buffers");
    }
}

}  // namespace vrdma::verbs
