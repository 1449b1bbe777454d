// Rounding of sizes, for cuda_reg and the transport. It is not installed.
#pragma once

#include <cstddef>

namespace cuda_reg {

constexpr std::size_t round_up(std::size_t size, std::size_t unit) noexcept {
    return (size + unit - 1) / unit * unit;
}

}  // namespace cuda_reg
