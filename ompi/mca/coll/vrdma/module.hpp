// What coll/vrdma has for one communicator.
#pragma once

#include "ompi/mca/coll/vrdma/ompi.hpp"

namespace vrdma::coll {

using Table = mca_coll_base_comm_coll_t;

/// Releases of one series add fields to a module and to the table, behind those for reduce_local,
/// which are the last that we use. 5.0.10 added one to each.
inline constexpr std::size_t module_leeway = 4 * sizeof(void*);

class Ledger;
class Topology;

/// Open MPI frees it with free(). Its list of modules keeps those below for as long as this one.
struct Module : mca_coll_base_module_t {
    std::array<std::byte, module_leeway> room_for_later_fields;
    ompi_communicator_t* comm;
    /// These three are set at the first call. The last two are null if no collective can be ours.
    bool is_surveyed;
    const Topology* topology;
    Ledger* ledger;
    std::uint32_t duplicates;  // of the communicator that have been begun
    Table below;
};

inline bool may_be_on_device = false;

}  // namespace vrdma::coll
