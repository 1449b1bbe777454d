// Which of MPI's reductions our GPU kernel can do.
#pragma once

#include "cuda_reg/work.hpp"
#include "ompi/mca/coll/vrdma/ompi.hpp"

extern "C" {
#include "opal/datatype/opal_datatype_internal.h"
}

namespace vrdma::coll {

/// Both are predefined, and MPI allows them together. Empty if the kernel lacks either.
inline std::optional<cuda_reg::Reduction> device_reduction(const ompi_op_t* op,
                                                           const ompi_datatype_t& type) {
    using cuda_reg::kernel::Op;
    using cuda_reg::kernel::Type;
    static_assert(sizeof(long) == sizeof(std::int64_t));
    constexpr std::array<std::pair<int, Type>, 12> types{{{OPAL_DATATYPE_INT1, Type::i8},
                                                          {OPAL_DATATYPE_INT2, Type::i16},
                                                          {OPAL_DATATYPE_INT4, Type::i32},
                                                          {OPAL_DATATYPE_INT8, Type::i64},
                                                          {OPAL_DATATYPE_LONG, Type::i64},
                                                          {OPAL_DATATYPE_UINT1, Type::u8},
                                                          {OPAL_DATATYPE_UINT2, Type::u16},
                                                          {OPAL_DATATYPE_UINT4, Type::u32},
                                                          {OPAL_DATATYPE_UINT8, Type::u64},
                                                          {OPAL_DATATYPE_UNSIGNED_LONG, Type::u64},
                                                          {OPAL_DATATYPE_FLOAT4, Type::f32},
                                                          {OPAL_DATATYPE_FLOAT8, Type::f64}}};

    const auto its_op = static_cast<Op>(ompi::place_of(op));
    // Open MPI describes MPI_Offset as unsigned.
    const int id = &type == MPI_OFFSET ? OPAL_DATATYPE_INT8 : type.super.id;
    const auto* found = std::ranges::find(types, id, &std::pair<int, Type>::first);
    // What is true in Fortran depends on its compiler.
    const bool is_fortran_logic =
        its_op >= Op::land &&
        (type.super.flags & OMPI_DATATYPE_FLAG_DATA_LANGUAGE) == OMPI_DATATYPE_FLAG_DATA_FORTRAN;
    if (its_op >= Op::move || found == types.end() || is_fortran_logic ||
        (found->second >= Type::f32 && its_op >= Op::band)) {
        return std::nullopt;
    }
    return cuda_reg::Reduction{its_op, found->second, static_cast<std::uint8_t>(type.super.size)};
}

}  // namespace vrdma::coll
