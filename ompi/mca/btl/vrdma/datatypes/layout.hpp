// Where the bytes of a datatype with gaps lie, by their place in the packed message. It names no
// buffer, so one layout serves all messages of its datatype. It takes no more memory than Open
// MPI's own description of the datatype.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cuda_reg/work.hpp"

namespace vrdma {

class Layout {
  public:
    /// Appends `count` blocks of `width` bytes, which start `stride` bytes apart.
    void add(std::ptrdiff_t displacement, std::size_t width, std::size_t count = 1,
             std::ptrdiff_t stride = 0);
    /// Appends `count` copies of `inner`, which start `stride` bytes apart.
    void add(Layout inner, std::size_t count, std::ptrdiff_t stride);
    /// Returns a layout that repeats this one without end, so that it serves any number of
    /// elements.
    Layout repeated(std::ptrdiff_t extent) &&;

    [[nodiscard]] std::size_t size() const noexcept { return size_; }
    /// Whether the width of each of its rows is a multiple of 8 bytes.
    [[nodiscard]] bool has_whole_words() const noexcept {
        return widths_ % sizeof(std::uint64_t) == 0;
    }

    /// The same runs in the form that the GPU's kernel reads, made on first use. Null if there are
    /// too many.
    [[nodiscard]] std::shared_ptr<const cuda_reg::Table> table() const;
    /// Whether a GPU's copy engine is as fast as our kernel for this layout. It is if the rows are
    /// wide and one call can copy many of them.
    [[nodiscard]] bool suits_copy_engine() const;

    /// Calls `take(address, width, height, stride)` for each group of equal rows that holds the
    /// `size` packed bytes from `offset` on, in a buffer at `base`.
    template <typename Take>
    void walk(std::uint64_t base, std::size_t offset, std::size_t size, const Take& take) const {
        assert(offset + size <= size_ && !runs_.empty());
        auto run = offset == 0 ? runs_.begin()
                               : std::ranges::upper_bound(runs_, offset, {}, &Run::offset) - 1;
        for (offset -= run->offset; size > 0; ++run) {
            size -= run->walk(base, std::exchange(offset, 0), size, take);
        }
    }

  private:
    /// Blocks of one size at equal distances, each of which is plain bytes or else a Layout.
    struct Run {
        std::size_t offset;  // in the packed data
        std::ptrdiff_t displacement;
        std::size_t width;
        std::size_t count;
        std::ptrdiff_t stride;
        std::unique_ptr<Layout> inner{};

        /// Adds a block to this run if it has the same size and stride. Returns whether it has.
        bool extend(std::ptrdiff_t next, std::size_t size) noexcept;

        /// Returns how many bytes it has taken, which is at most `most`.
        template <typename Take>
        std::size_t walk(std::uint64_t base, std::size_t from, std::size_t most,
                         const Take& take) const {
            assert(width > 0);
            const std::size_t size = std::min(most, width * count - from);
            std::size_t index = from < width ? 0 : from / width;
            std::size_t column = from - index * width;
            for (std::size_t left = size; left > 0; column = 0) {
                const std::uint64_t address = base + displacement + index * stride;
                const std::size_t part = std::min(width - column, left);
                std::size_t height = 1;
                if (inner != nullptr) {
                    inner->walk(address, column, part, take);
                } else {
                    height = part == width && left > width ? left / width : 1;
                    take(address + column, part, height, stride);
                }
                index += height;
                left -= part * height;
            }
            return size;
        }
    };

    struct Flat : cuda_reg::Table {
        bool suits_copy_engine = true;
    };

    [[nodiscard]] const std::shared_ptr<Flat>& flat() const;
    void append_to(Flat& flat) const;

    std::vector<Run> runs_;
    std::size_t size_ = 0;
    std::size_t widths_ = 0;  // of all rows, combined by a bitwise or
    mutable std::shared_ptr<Flat> flat_;
};

}  // namespace vrdma
