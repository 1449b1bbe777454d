// The headers of Open MPI's windows. Their layout is the same in 4.1 and 5.0.
#pragma once

#include "ompi/mca/coll/vrdma/ompi.hpp"

extern "C" {
#include "ompi/datatype/ompi_datatype_internal.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/win/win.h"

extern int ompi_op_ddt_map[];  // NOLINT(modernize-avoid-c-arrays): Open MPI's
}

namespace vrdma::ompi {

/// Whether MPI defines one of its own reductions for one of its own types.
inline bool can_reduce(const ompi_op_t* op, const ompi_datatype_t& element) {
    // The start of an ompi_op_t. Its header needs one of Fortran's, which packages leave out.
    struct Start {
        opal_object_t object;
        std::array<char, MPI_MAX_OBJECT_NAME> name;
        int kind;
        std::uint32_t flags;
        int fortran_handle;
        void* first_function;  // of one for each type
    };
    const int index = ompi_op_ddt_map[element.id];
    return index >= 0 && (&reinterpret_cast<const Start*>(op)->first_function)[index] != nullptr;
}

}  // namespace vrdma::ompi
