// Sharing out the memory that may be pinned. Every pool counts against it once for each rail.
#pragma once

#include <string>

#include "core/lane.hpp"

namespace vrdma::verbs {

class Budget {
  public:
    Budget(const Settings& settings, std::size_t rails);

    /// That of a send or receive buffer.
    [[nodiscard]] std::size_t packet_size() const noexcept;
    /// For each rail.
    [[nodiscard]] std::size_t receive_buffers() const noexcept;
    /// As bounce_shape(), with smaller buffers where memory is short.
    [[nodiscard]] cuda_reg::Pool::Shape bounce_buffers(Access access) const noexcept;
    /// What the lane pins as it opens.
    [[nodiscard]] std::size_t need() const noexcept;

    /// Throws the Error for a lane that ran out of pinned memory as it opened.
    [[noreturn]] void refuse(const std::string& ports) const;

  private:
    const Settings& settings_;
    std::size_t rails_;
    std::size_t memlock_ = SIZE_MAX;
    std::size_t share_;  // of one rail
};

}  // namespace vrdma::verbs
