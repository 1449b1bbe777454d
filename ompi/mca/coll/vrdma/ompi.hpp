// The headers of Open MPI's collectives.
#pragma once

#include <algorithm>

#include "openmpi/mpi.hpp"

extern "C" {
#include "ompi/mca/coll/coll.h"
#include "ompi/mca/topo/topo.h"
}

namespace vrdma::ompi {

#if OPAL_MAJOR_VERSION >= 6

inline constexpr int coll_major_version = 3;
inline constexpr int coll_minor_version = 0;
inline constexpr bool modules_install_themselves = true;

/// The number of elements in a call, and the arrays that have a count or a displacement for each
/// rank.
using Count = std::size_t;
using Counts = ompi_count_array_t;
using Displacements = ompi_disp_array_t;
using WideDisplacements = ompi_disp_array_t;

inline std::size_t count_at(Counts counts, std::size_t rank) {
    return ompi_count_array_get(counts, rank);
}

inline std::ptrdiff_t displacement_at(Displacements displacements, std::size_t rank) {
    return ompi_disp_array_get(displacements, rank);
}

#else

inline constexpr int coll_major_version = 2;
inline constexpr int coll_minor_version = OPAL_MAJOR_VERSION >= 5 ? 4 : 0;
inline constexpr bool modules_install_themselves = false;

using Count = int;
using Counts = const int*;
using Displacements = const int*;
using WideDisplacements = const MPI_Aint*;

inline std::size_t count_at(Counts counts, std::size_t rank) {
    return counts[rank];
}

template <typename Integer>
std::ptrdiff_t displacement_at(const Integer* displacements, std::size_t rank) {
    return displacements[rank];
}

#endif

inline std::size_t sum_of(Counts counts, std::size_t ranks) {
    std::size_t sum = 0;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
        sum += count_at(counts, rank);
    }
    return sum;
}

/// Applies an operation. Open MPI's inline function for that would tie us to the length of its
/// table of types, which grows within a series. Its header cannot be read as C++.
extern "C" int mca_coll_base_reduce_local(const void* in, void* in_out, Count count,
                                          ompi_datatype_t* type, ompi_op_t* op,
                                          mca_coll_base_module_t* unused);

template <typename Number>
[[gnu::always_inline]] inline void add_to(void* sum, const void* term) {
    *static_cast<Number*>(sum) += *static_cast<const Number*>(term);
}

/// Applies a predefined operation to aligned elements of a type that it can reduce. It calls the
/// operation's function directly, as mca_coll_base_reduce_local() would add 50 instructions.
/// That function's last argument is a module, which none of Open MPI's components reads. It takes
/// 40 more to reach the sum of one word, which is what dot products and counters need.
[[gnu::always_inline]] inline void reduce_directly(const ompi_op_t* op, ompi_datatype_t* type,
                                                   int count, const void* in, void* in_out) {
    if (count == 1 && op == MPI_SUM && type->super.size == sizeof(std::uint64_t)) {
        switch (type->super.flags & OMPI_DATATYPE_FLAG_DATA_TYPE) {
            case OMPI_DATATYPE_FLAG_DATA_INT:
                return add_to<std::uint64_t>(in_out, in);
            case OMPI_DATATYPE_FLAG_DATA_FLOAT:
                return add_to<double>(in_out, in);
            default:
                break;
        }
    }
    using Function = void(const void*, void*, int*, ompi_datatype_t**, void*);
    reinterpret_cast<Function*> (*function_of(op, *type))(in, in_out, &count, &type, nullptr);
}

/// MPI's bindings take a collective's request for one of libnbc's, and keep what they retain here.
struct CollectiveRequest : ompi_request_t {
    std::array<void*, 64> room;
};

/// MPI's own operations for reductions, the commonest first. Windows send a place in this list.
inline const std::array<ompi_op_t*, 12> predefined_reductions{
    MPI_SUM,  MPI_MAX,  MPI_MIN, MPI_PROD, MPI_BAND,   MPI_BOR,
    MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MAXLOC, MPI_MINLOC};

/// The operation's place in that list, or the list's length.
inline std::uint32_t place_of(const ompi_op_t* op) {
    return std::ranges::find(predefined_reductions, op) - predefined_reductions.begin();
}

/// Whether the operation and the type are both predefined by MPI.
inline bool is_predefined(const ompi_op_t* op, ompi_datatype_t& type) {
    return place_of(op) < predefined_reductions.size() && ompi_datatype_is_predefined(&type) != 0;
}

/// A zeroed T, whose start is an object of that class of Open MPI's. Open MPI frees it.
template <typename T>
T* make_object(opal_class_t& its_class) {
    auto* object = static_cast<T*>(std::calloc(1, sizeof(T)));
    OBJ_CONSTRUCT_INTERNAL(object, &its_class);  // NOLINT: Open MPI's macro
    return object;
}

}  // namespace vrdma::ompi
