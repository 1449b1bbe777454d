#include "ompi/mca/coll/vrdma/survey.hpp"

#include <mutex>
#include <numeric>
#include <unordered_map>

#include "ompi/mca/coll/vrdma/ledger.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "openmpi/modex.hpp"

namespace vrdma::coll {
namespace {

/// What a rank has published of itself.
struct Traits {
    bool shares_cores;
    bool has_cuda;
};

/// What has been found so far. It is never destroyed, as a program may exit with communicators.
struct Findings {
    std::recursive_mutex mutex;
    /// Duplicates of a communicator share its group, and so its topology.
    std::unordered_map<const ompi_group_t*, std::weak_ptr<Topology>> topologies;
    /// By rank in this job.
    std::unordered_map<std::uint32_t, std::optional<std::uint32_t>> nodes;
    std::unordered_map<std::uint32_t, std::uint64_t> seats;
    std::unordered_map<std::uint32_t, Traits> traits;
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

Traits look_up_traits(opal_process_name_t name) {
    const auto address = name.vpid == OPAL_PROC_MY_NAME.vpid
                             ? pml::matcher->transport().whole().lanes().address()
                             : decode<Address>(mca::look_up_address(name));
    return address ? Traits{address->shares_cores != 0, address->has_cuda != 0} : Traits{};
}

std::uint64_t look_up_seat(opal_process_name_t name) {
    std::uint64_t seat = 0;
    for (const std::uint32_t number : mca::look_up_seat(name)) {
        seat = seat << Topology::Seat::bits | number;
    }
    return seat;
}

/// Null if the ranks are not all of this job.
std::shared_ptr<const Groups> nodes_of(ompi_group_t& group, const Settings& settings) {
    std::vector<std::uint32_t> nodes(group.grp_proc_count);
    bool are_known = true;
    for (int rank = 0; rank < group.grp_proc_count; ++rank) {
        const opal_process_name_t name = ompi_group_get_proc_name(&group, rank);
        if (name.jobid != OPAL_PROC_MY_NAME.jobid) {
            return nullptr;
        }
        if (settings.local_ranks < settings.job_ranks) {
            const auto node = look_up_once(findings().nodes, name, mca::look_up_node);
            are_known = are_known && node;
            nodes[rank] = node.value_or(0);
        }
    }
    if (!are_known) {
        std::iota(nodes.begin(), nodes.end(), 0);
    }
    return std::make_shared<Groups>(nodes);
}

/// Null as nodes_of().
Topology* make_topology(ompi_group_t& group) {
    const Settings& settings = pml::matcher->transport().services().settings;
    const std::shared_ptr<const Groups> nodes = nodes_of(group, settings);
    if (!nodes) {
        return nullptr;
    }
    const auto traits_of = [&](int rank) {
        return look_up_once(findings().traits, ompi_group_get_proc_name(&group, rank),
                            look_up_traits);
    };
    const std::span<const int> neighbours = nodes->members(nodes->group_of(group.grp_my_rank));
    const bool may_be_crowded =
        settings.shares_cores() && neighbours.size() <= Topology::most_in_crowd;
    std::vector<Topology::Seat> seats(neighbours.size());
    for (std::size_t i = 0; i < seats.size() && seats.size() > 2; ++i) {
        seats[i] = {look_up_once(findings().seats, ompi_group_get_proc_name(&group, neighbours[i]),
                                 look_up_seat),
                    may_be_crowded && traits_of(neighbours[i]).shares_cores};
    }
    // If the first rank has no GPU then not all have one, and that takes a single look-up to know.
    return new Topology(nodes, seats, group.grp_my_rank, traits_of(0).has_cuda);
}

}  // namespace

std::shared_ptr<Topology> topology_of(ompi_group_t* group) {
    const std::scoped_lock guard(findings().mutex);
    const auto known = findings().topologies.find(group);
    std::shared_ptr<Topology> topology =
        known != findings().topologies.end() ? known->second.lock() : nullptr;
    if (Topology* made = topology ? nullptr : make_topology(*group)) {
        const auto forget = [group](Topology* unused) {
            const std::scoped_lock its_guard(findings().mutex);
            findings().topologies.erase(group);
            delete unused;
        };
        topology = {made, forget};
        findings().topologies[group] = topology;
    }
    return topology;
}

void survey(Module& module) {
    // One thread may make a collective call while another's progress makes a duplicate.
    static std::mutex one_at_a_time;
    const std::scoped_lock guard(one_at_a_time);
    if (module.is_surveyed) {
        return;
    }
    std::shared_ptr<Topology> topology = topology_of(module.comm->c_local_group);
    if (const Topology* found = topology.get()) {
        auto ledger = std::make_unique<Ledger>(std::move(topology));
        module.ledger = ledger.get();
        pml::matcher->keep(pml::context_of(module.comm), std::move(ledger));
        module.topology = found;  // last, as a blocking call looks at nothing else
    }
    module.is_surveyed = true;
}

}  // namespace vrdma::coll
