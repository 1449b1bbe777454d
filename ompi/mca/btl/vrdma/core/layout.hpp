// Where the bytes of a buffer with gaps lie, by their place in the packed message.
#pragma once

#include <algorithm>
#include <vector>

#include "core/blocks.hpp"

namespace vrdma {

class Layout {
  public:
    /// Appends the next block.
    void add(std::byte* address, std::size_t size) {
        if (size > 0 && (runs_.empty() || !runs_.back().extend(address, size))) {
            runs_.push_back({size_, address, size});
        }
        size_ += size;
    }
    void clear() noexcept {
        runs_.clear();
        size_ = 0;
    }
    [[nodiscard]] bool empty() const noexcept { return runs_.empty(); }
    [[nodiscard]] std::byte* first_byte() const noexcept { return runs_.front().address; }

    /// Adds the copies of `packed.size()` bytes from `offset` on, to `packed` or else from it.
    void plan(Blocks& blocks, std::size_t offset, std::span<std::byte> packed, bool packs) const {
        assert(offset + packed.size() <= size_);
        auto run = std::ranges::upper_bound(runs_, offset, {}, &Run::offset) - 1;
        while (!packed.empty()) {
            run += offset == run->offset + run->width * run->height ? 1 : 0;
            const std::size_t row = (offset - run->offset) / run->width;
            const std::size_t column = (offset - run->offset) % run->width;
            const std::size_t width = std::min(run->width - column, packed.size());
            const std::size_t height =
                width == run->width ? std::min(run->height - row, packed.size() / width) : 1;
            std::byte* spread = run->address + row * run->pitch + column;
            blocks.add(
                packs ? cuda_reg::Rows{packed.data(), spread, width, height, width, run->pitch}
                      : cuda_reg::Rows{spread, packed.data(), width, height, run->pitch, width});
            offset += width * height;
            packed = packed.subspan(width * height);
        }
    }

  private:
    /// Blocks of one size, at equal distances.
    struct Run {
        std::size_t offset;
        std::byte* address;
        std::size_t width;
        std::size_t height = 1;
        std::size_t pitch = 0;

        bool extend(const std::byte* next, std::size_t size) noexcept {
            const std::size_t distance = to_wire(next) - to_wire(address);
            if (height == 1 && distance == width) {
                width += size;
                return true;
            }
            if (size != width || to_wire(next) < to_wire(address) + width ||
                (height > 1 && distance != height * pitch)) {
                return false;
            }
            pitch = height++ == 1 ? distance : pitch;
            return true;
        }
    };

    std::vector<Run> runs_;
    std::size_t size_ = 0;
};

/// As Layout::plan(), for a buffer at `base` that has gaps only if it has a layout.
inline void plan_copies(Blocks& blocks, std::byte* base, const Layout* layout, std::size_t offset,
                        std::span<std::byte> packed, bool packs) {
    if (layout != nullptr) {
        layout->plan(blocks, offset, packed, packs);
    } else {
        blocks.add(packs ? packed.data() : base + offset, packs ? base + offset : packed.data(),
                   packed.size());
    }
}

}  // namespace vrdma
