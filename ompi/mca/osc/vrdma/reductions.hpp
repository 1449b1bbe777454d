// MPI's predefined operations and datatypes as numbers that mean the same on every rank.
#pragma once

#include "core/wire.hpp"
#include "ompi/mca/osc/vrdma/ompi.hpp"

namespace vrdma::osc {

/// Empty unless an accumulate may use this operation.
std::optional<std::uint8_t> effect_of(const ompi_op_t* op) noexcept;
/// The predefined type of all of its elements. Null if they differ.
ompi_datatype_t* element_of(ompi_datatype_t* type) noexcept;
/// What an effect and the `id` of such a type stand for. Null unless they are a reduction of MPI's.
std::pair<ompi_op_t*, ompi_datatype_t*> reduction_of(std::uint8_t effect,
                                                     std::uint16_t id) noexcept;
/// As windows::Host::reduce().
bool reduce_packed(std::uint8_t effect, std::uint16_t id, Bytes in, std::byte* in_out) noexcept;

}  // namespace vrdma::osc
