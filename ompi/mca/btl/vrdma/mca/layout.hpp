// Open MPI's loader takes any plugin, whatever it was built against, so vrdma checks for itself.
#pragma once

#include <optional>
#include <span>

#include "core/notice.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {

struct Class {
    const opal_class_t& running;
    std::size_t built_size;
};

/// Empty if this Open MPI lays out the BTL's structures, and `more`, as our headers did.
std::optional<Notice> check_layout(std::span<const Class> more = {});

}  // namespace vrdma::mca
