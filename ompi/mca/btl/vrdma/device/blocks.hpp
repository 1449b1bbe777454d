// Gathers the many small copies of a strided datatype into a few two-dimensional ones.
#pragma once

#include <vector>

#include "core/wire.hpp"
#include "cuda_reg/gpu.hpp"

namespace vrdma::device {

class Blocks {
  public:
    void add(std::byte* to, const std::byte* from, std::size_t size) {
        if (size > 0 && (rows_.empty() || !extend(rows_.back(), to, from, size))) {
            rows_.push_back({to, from, size});
        }
    }

    /// In the order in which they must be carried out.
    [[nodiscard]] std::span<const cuda_reg::Rows> rows() const noexcept { return rows_; }
    void clear() noexcept { rows_.clear(); }

  private:
    static bool extend(cuda_reg::Rows& rows, const std::byte* to, const std::byte* from,
                       std::size_t size) noexcept {
        if (size != rows.width || to_wire(to) < to_wire(rows.to) + size ||
            to_wire(from) < to_wire(rows.from) + size) {
            return false;
        }
        const std::size_t to_distance = to_wire(to) - to_wire(rows.to);
        const std::size_t from_distance = to_wire(from) - to_wire(rows.from);
        if (rows.height == 1) {
            rows.to_pitch = to_distance;
            rows.from_pitch = from_distance;
        }
        const bool is_next = to_distance == rows.height * rows.to_pitch &&
                             from_distance == rows.height * rows.from_pitch;
        rows.height += is_next ? 1 : 0;
        return is_next;
    }

    std::vector<cuda_reg::Rows> rows_;
};

}  // namespace vrdma::device
