// Tells when a thread is in MPI_Pack or MPI_Unpack. Open MPI has no interface by which a component
// could take those calls, but each constructs a convertor, whose class lets us learn of that.
#pragma once

#include <optional>

#include "openmpi/ompi.hpp"

namespace vrdma::patches {

struct PackCall {
    const opal_convertor_t* convertor = nullptr;  // null outside those calls
    bool packs = false;
    std::optional<bool> is_done{};  // for the caller to set. Each call starts with it empty
};

void start_watching_pack_calls();
void stop_watching_pack_calls();
/// The call that this thread is in.
PackCall& this_pack_call() noexcept;

}  // namespace vrdma::patches
