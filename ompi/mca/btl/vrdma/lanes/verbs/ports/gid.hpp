// Choosing a port's address from its GID table.
#pragma once

#include "lanes/verbs/ports/ports.hpp"

namespace vrdma::verbs {

/// Sets the port's GID, its index and its subnet. False if the port has none.
/// Throws BadParameter if it lacks the `wanted` one.
bool choose_gid(Port& port, std::optional<std::size_t> wanted);

}  // namespace vrdma::verbs
