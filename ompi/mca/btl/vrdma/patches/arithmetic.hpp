// Mends those of Open MPI's predefined reductions that give wrong results. Its op/avx saturates
// sums of 8-bit and 16-bit integers that should wrap round, and it compares some integers with the
// wrong sign.
#pragma once

namespace vrdma::patches {

/// Call this once Open MPI has chosen its functions for reductions. It may be called again.
void mend_arithmetic() noexcept;

}  // namespace vrdma::patches
