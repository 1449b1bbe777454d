// The headers of Open MPI's collectives.
#pragma once

#include <algorithm>

#include "ompi/mca/pml/vrdma/ompi.hpp"

extern "C" {
#include "ompi/mca/coll/coll.h"

/// Applies an operation. Open MPI's inline function for that would tie us to the length of its
/// table of types, which grows within a series. Its header cannot be read as C++.
int mca_coll_base_reduce_local(const void* in, void* in_out, int count, ompi_datatype_t* type,
                               ompi_op_t* op, mca_coll_base_module_t* unused);
}

namespace vrdma::ompi {

inline constexpr int coll_minor_version = OPAL_MAJOR_VERSION >= 5 ? 4 : 0;

/// MPI's bindings take a collective's request for one of libnbc's, and keep what they retain here.
struct CollectiveRequest : ompi_request_t {
    std::array<void*, 64> room;
};

/// MPI's own operations for reductions, the commonest first. Windows send a place in this list.
inline const std::array<ompi_op_t*, 12> predefined_reductions{
    MPI_SUM,  MPI_MAX,  MPI_MIN, MPI_PROD, MPI_BAND,   MPI_BOR,
    MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MAXLOC, MPI_MINLOC};

/// Whether both are MPI's own.
inline bool is_predefined(const ompi_op_t* op, ompi_datatype_t& type) {
    return std::ranges::find(predefined_reductions, op) != predefined_reductions.end() &&
           ompi_datatype_is_predefined(&type) != 0;
}

/// A zeroed T, whose start is an object of that class of Open MPI's. Open MPI frees it.
template <typename T>
T* make_object(opal_class_t& its_class) {
    auto* object = static_cast<T*>(std::calloc(1, sizeof(T)));
    OBJ_CONSTRUCT_INTERNAL(object, &its_class);  // NOLINT: Open MPI's macro
    return object;
}

}  // namespace vrdma::ompi
