// The headers of Open MPI's windows.
#pragma once

#include "ompi/mca/coll/vrdma/ompi.hpp"

extern "C" {
#include "ompi/datatype/ompi_datatype_internal.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/win/win.h"

extern int ompi_op_ddt_map[];  // NOLINT(modernize-avoid-c-arrays): Open MPI's
}

namespace vrdma::ompi {

inline constexpr int osc_major_version = OPAL_MAJOR_VERSION >= 6 ? 4 : 3;

/// A window's displacement unit.
using Unit = std::conditional_t<OPAL_MAJOR_VERSION >= 6, std::ptrdiff_t, int>;

/// For MPI_Win_shared_query on a window that is not shared. Since MPI 4.1 that is no error, and
/// the bindings answer with a size of 0.
inline constexpr int window_is_not_shared =
    OPAL_MAJOR_VERSION >= 6 ? int{OMPI_ERR_NOT_SUPPORTED} : MPI_ERR_RMA_FLAVOR;

/// Whether MPI allows this predefined operation on this predefined type.
inline bool can_reduce(const ompi_op_t* op, const ompi_datatype_t& element) {
    // The first fields of an ompi_op_t. Its own header cannot be used, as it includes a Fortran
    // header that packages leave out.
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
