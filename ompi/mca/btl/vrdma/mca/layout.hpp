// Open MPI's loader takes any plugin, whatever it was built against, so vrdma checks for itself.
#pragma once

#include <optional>

#include "core/notice.hpp"

namespace vrdma::mca {

/// Empty if this Open MPI lays its structures out as our headers did.
std::optional<Notice> check_layout();

}  // namespace vrdma::mca
