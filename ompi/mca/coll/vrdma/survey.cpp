#include "ompi/mca/coll/vrdma/survey.hpp"

#include <mutex>
#include <unordered_map>

#include "ompi/mca/coll/vrdma/ledger.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "openmpi/modex.hpp"

namespace vrdma::coll {
namespace {

/// What has been found so far. It is never destroyed, as a program may exit with communicators.
struct Findings {
    std::recursive_mutex mutex;
    /// Duplicates of a communicator share its group, and so its topology.
    std::unordered_map<const ompi_group_t*, std::weak_ptr<Topology>> topologies;
    /// By rank in this job.
    std::unordered_map<std::uint32_t, std::optional<std::uint32_t>> nodes;
    std::unordered_map<std::uint32_t, std::uint64_t> caches;
    std::unordered_map<std::uint32_t, bool> sharers_of_cores;
};

Findings& findings() {
    static auto* const all = new Findings;
    return *all;
}

template <typename Map, typename LookUp>
auto look_up_once(Map& known, opal_process_name_t name, LookUp look_up) {
    const auto found = known.find(name.vpid);
    return (found != known.end() ? found : known.emplace(name.vpid, look_up(name)).first)->second;
}

bool shares_cores(opal_process_name_t name) {
    const auto address = decode<Address>(mca::look_up_address(name));
    return address && address->shares_cores != 0;
}

/// Empty if the ranks are not all of this job.
std::vector<Topology::Site> sites_of(ompi_group_t& group) {
    const Settings& settings = pml::matcher->transport().services().settings;
    std::vector<Topology::Site> sites(group.grp_proc_count);
    bool knows_nodes = true;
    for (int rank = 0; rank < group.grp_proc_count; ++rank) {
        const opal_process_name_t name = ompi_group_get_proc_name(&group, rank);
        if (name.jobid != OPAL_PROC_MY_NAME.jobid) {
            return {};
        }
        if (settings.local_ranks < settings.job_ranks) {
            const auto node = look_up_once(findings().nodes, name, mca::look_up_node);
            knows_nodes = knows_nodes && node;
            sites[rank].node = node.value_or(0);
        }
    }
    const std::uint32_t here = sites[group.grp_my_rank].node;
    const bool may_be_crowded =
        settings.shares_cores() &&
        std::ranges::count(sites, here, &Topology::Site::node) <= Topology::most_in_crowd;
    for (int rank = 0; rank < group.grp_proc_count; ++rank) {
        if (!knows_nodes) {
            sites[rank].node = rank;
        } else if (sites[rank].node == here && sites.size() > 2) {
            const opal_process_name_t name = ompi_group_get_proc_name(&group, rank);
            sites[rank].cache = look_up_once(findings().caches, name, mca::look_up_cache);
            sites[rank].shares_cores =
                may_be_crowded && (rank == group.grp_my_rank ||
                                   look_up_once(findings().sharers_of_cores, name, shares_cores));
        }
    }
    return sites;
}

std::shared_ptr<Topology> topology_of(ompi_group_t* group) {
    const std::scoped_lock guard(findings().mutex);
    const auto known = findings().topologies.find(group);
    std::shared_ptr<Topology> topology =
        known != findings().topologies.end() ? known->second.lock() : nullptr;
    if (const auto sites = topology ? std::vector<Topology::Site>() : sites_of(*group);
        !sites.empty()) {
        const auto forget = [group](Topology* unused) {
            const std::scoped_lock its_guard(findings().mutex);
            findings().topologies.erase(group);
            delete unused;
        };
        topology = {new Topology(sites, group->grp_my_rank), forget};
        findings().topologies[group] = topology;
    }
    return topology;
}

}  // namespace

void survey(Module& module) {
    // One thread may make a collective call while another's progress makes a duplicate.
    static std::mutex one_at_a_time;
    const std::scoped_lock guard(one_at_a_time);
    if (module.is_surveyed) {
        return;
    }
    std::shared_ptr<Topology> topology = topology_of(module.comm->c_local_group);
    module.topology = topology.get();
    if (topology) {
        auto ledger = std::make_unique<Ledger>(std::move(topology));
        module.ledger = ledger.get();
        pml::matcher->keep(pml::context_of(module.comm), std::move(ledger));
    }
    module.is_surveyed = true;
}

}  // namespace vrdma::coll
