// Gathers work for a GPU. Many small copies become a few of two or three dimensions.
#pragma once

#include <tuple>
#include <vector>

#include "core/wire.hpp"
#include "cuda_reg/gpu.hpp"

namespace vrdma {

class Blocks {
  public:
    void add(std::byte* to, const std::byte* from, std::size_t size) {
        if (size > 0 && (rows_.empty() || !extend(rows_.back(), to, from, size))) {
            rows_.push_back({to, from, size});
        }
    }

    void add(const cuda_reg::Rows& plane) {
        if (plane.height == 1) {
            add(plane.to, plane.from, plane.width);
        } else if (rows_.empty() || !stack(rows_.back(), plane)) {
            rows_.push_back(plane);
        }
    }

    void add(cuda_reg::Packing packing) { packings_.push_back(std::move(packing)); }

    /// The copies, in the order in which they must be carried out.
    [[nodiscard]] std::span<const cuda_reg::Rows> rows() const noexcept { return rows_; }
    [[nodiscard]] cuda_reg::Work work() const noexcept { return {rows_, packings_}; }
    void clear() noexcept {
        rows_.clear();
        packings_.clear();
    }

    /// Carries out the copies with the CPU.
    void copy() const noexcept {
        for (const cuda_reg::Rows& rows : rows_) {
            rows.all_blocks([](std::byte* to, const std::byte* from, std::size_t size) {
                return std::memcpy(to, from, size) != nullptr;
            });
        }
    }

  private:
    static bool stack(cuda_reg::Rows& box, const cuda_reg::Rows& plane) noexcept {
        const auto is_next = [&](const std::byte* first, const std::byte* next, std::size_t pitch,
                                 std::size_t plane_pitch) {
            const std::size_t distance = to_wire(next) - to_wire(first);
            return box.depth > 1
                       ? distance == box.depth * plane_pitch
                       : next > first && distance % pitch == 0 && distance / pitch >= box.height;
        };
        if (std::tie(box.width, box.height, box.to_pitch, box.from_pitch) !=
                std::tie(plane.width, plane.height, plane.to_pitch, plane.from_pitch) ||
            !is_next(box.to, plane.to, box.to_pitch, box.to_plane_pitch) ||
            !is_next(box.from, plane.from, box.from_pitch, box.from_plane_pitch)) {
            return false;
        }
        box.to_plane_pitch = (plane.to - box.to) / box.depth;
        box.from_plane_pitch = (plane.from - box.from) / box.depth;
        ++box.depth;
        return true;
    }
    static bool extend(cuda_reg::Rows& rows, const std::byte* to, const std::byte* from,
                       std::size_t size) noexcept {
        if (size != rows.width || rows.depth > 1 || to_wire(to) < to_wire(rows.to) + size ||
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
    std::vector<cuda_reg::Packing> packings_;
};

}  // namespace vrdma
