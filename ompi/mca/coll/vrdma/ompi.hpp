// The headers of Open MPI's collectives.
#pragma once

#include "ompi/mca/pml/vrdma/ompi.hpp"

extern "C" {
#include "ompi/mca/coll/coll.h"
// This header passes a void* for a char*, as only C allows.
#define ompi_datatype_copy_content_same_ddt(type, count, to, from) \
    ompi_datatype_copy_content_same_ddt(type, count, (char*)(to), (char*)(from))
#include "ompi/op/op.h"
#undef ompi_datatype_copy_content_same_ddt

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

/// Whether both are MPI's own.
inline bool is_predefined(ompi_op_t& op, ompi_datatype_t& type) {
    return ompi_op_is_intrinsic(&op) && ompi_datatype_is_predefined(&type) != 0;
}

/// A zeroed T, whose start is an object of that class of Open MPI's. Open MPI frees it.
template <typename T>
T* make_object(opal_class_t& its_class) {
    auto* object = static_cast<T*>(std::calloc(1, sizeof(T)));
    OBJ_CONSTRUCT_INTERNAL(object, &its_class);  // NOLINT: Open MPI's macro
    return object;
}

}  // namespace vrdma::ompi
