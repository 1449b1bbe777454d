// The counters as a table for people.
#pragma once

#include <string>

#include "core/counters.hpp"

namespace vrdma {

/// Rows that would hold only zeros are left out.
std::string report(const Counters& counters, std::size_t pinned_bytes);

}  // namespace vrdma
