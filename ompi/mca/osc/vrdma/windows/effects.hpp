// What an access does to host memory. A target does this for the messages that it gets, and an
// origin for its own accesses to a mapped window.
#pragma once

#include <vector>

#include "ompi/mca/osc/vrdma/windows/state.hpp"

namespace vrdma::windows {

class Effects {
  public:
    /// Changes packed bytes by as many of `data`, or twice as many for a compare-and-swap. Returns
    /// false for a reduction that cannot be applied to them.
    static bool apply(Host& host, const Change& change, Bytes data, std::byte* bytes) noexcept;

    /// The same for a target that may have gaps, and an effect that is not effect::none.
    bool apply(Host& host, const Change& change, Bytes data, const Payload& target) noexcept;

    /// The payload's bytes, side by side. They are valid until the next call of this function.
    Bytes gather(const Payload& payload) noexcept;

  private:
    std::vector<std::byte> gathered_;
    std::vector<std::byte> changed_;
};

}  // namespace vrdma::windows
