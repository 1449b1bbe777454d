// Tries what a rail relies on, as it opens. Some providers accept a request and then get it wrong:
// bnxt_re corrupts inline sends in rdma-core 47 to 56, and misplaces an addend before 47.
#pragma once

#include "lanes/verbs/ports/rail.hpp"

namespace vrdma::verbs {

/// Finds the inline size, and takes out of the rail's capabilities what fails over loopback. It
/// makes one queue pair, unless something fails. Throws std::system_error if it can make none.
void try_out(Rail& rail, Listener& listener);

}  // namespace vrdma::verbs
