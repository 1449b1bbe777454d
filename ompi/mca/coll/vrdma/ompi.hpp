// The headers of Open MPI's collectives.
#pragma once

#include "ompi/mca/pml/vrdma/ompi.hpp"

extern "C" {
#include "ompi/mca/coll/coll.h"
}

namespace vrdma::ompi {

inline constexpr int coll_minor_version = OPAL_MAJOR_VERSION >= 5 ? 4 : 0;

/// A zeroed T, whose start is an object of that class of Open MPI's. Open MPI frees it.
template <typename T>
T* make_object(opal_class_t& its_class) {
    auto* object = static_cast<T*>(std::calloc(1, sizeof(T)));
    OBJ_CONSTRUCT_INTERNAL(object, &its_class);  // NOLINT: Open MPI's macro
    return object;
}

}  // namespace vrdma::ompi
