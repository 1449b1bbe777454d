// Open MPI's loader takes any plugin, whatever it was built against, so vrdma checks for itself.
#pragma once

#include <optional>
#include <span>

#include "core/notice.hpp"
#include "openmpi/ompi.hpp"

namespace vrdma::mca {

struct Class {
    const opal_class_t& running;
    std::size_t built_size;
    /// By how much its size may differ, if releases change it only past the fields that we use.
    std::size_t leeway = 0;
};

/// Empty if this Open MPI lays out the BTL's structures, and `more`, as our headers did.
std::optional<Notice> check_layout(std::span<const Class> more = {});
/// Whether a component that needs those classes can run. If it cannot, the user is told.
bool layout_suits(const char* component, std::span<const Class> classes);

}  // namespace vrdma::mca
