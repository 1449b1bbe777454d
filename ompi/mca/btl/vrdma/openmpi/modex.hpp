// Ranks' names, and the exchange of their addresses through the launcher.
#pragma once

#include <vector>

#include "core/wire.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {

inline PeerId id_of(opal_process_name_t name) {
    return PeerId{name.jobid} << 32U | name.vpid;
}

inline opal_process_name_t name_of(PeerId id) {
    return {job_of(id), static_cast<opal_vpid_t>(id)};
}

/// Call this each time that Open MPI starts.
void count_start();
/// Throws std::runtime_error.
void publish_address(Bytes address);
/// Empty if that rank does not run vrdma.
std::vector<std::byte> look_up_address(opal_process_name_t name);
/// The launcher's number for the node of a rank of this job. Empty if it has not given one.
std::optional<std::uint32_t> look_up_node(opal_process_name_t name);
/// For a rank of this node: a number that sorts it by its package, and then by its L3 cache.
std::uint64_t look_up_cache(opal_process_name_t name);

}  // namespace vrdma::mca
