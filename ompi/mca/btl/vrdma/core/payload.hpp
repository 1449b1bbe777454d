// A buffer of the program's, described once for all that move its bytes: which kind of memory it
// is, and where its data lies.
#pragma once

#include "core/blocks.hpp"
#include "core/copy.hpp"
#include "core/layout.hpp"

namespace vrdma {

struct Payload {
    /// Its first byte, or with a layout the address from which that counts.
    std::byte* base = nullptr;
    std::size_t size = 0;                    // when packed
    const Layout* layout = nullptr;          // null if it has no gaps
    cuda_reg::GpuContext* device = nullptr;  // null for host memory
    /// Follows the kernels that were launched before the call. Null once they have run.
    cuda_reg::GpuEvent* kernels = nullptr;
    bool broken = false;    // that event has failed, so the contents cannot be trusted
    std::size_t start = 0;  // the layout's packed bytes that come before it

    /// So many of its packed bytes, from `offset` on. They follow no kernels.
    [[nodiscard]] Payload part(std::size_t offset, std::size_t length) const noexcept {
        assert(offset + length <= size);
        if (length == 0) {
            return {};
        }
        return layout == nullptr ? Payload{base + offset, length, nullptr, device}
                                 : Payload{base, length, layout, device, {}, {}, start + offset};
    }

    /// Whether it is host memory without gaps.
    [[nodiscard]] bool is_plain() const noexcept { return layout == nullptr && device == nullptr; }

    /// These two move the packed bytes from `offset` on, of host memory.
    void pack(std::size_t offset, std::span<std::byte> packed) const noexcept {
        if (layout != nullptr) [[unlikely]] {
            move_rows<true>(offset, packed);
        } else {
            copy_bytes(packed.data(), {base + offset, packed.size()});
        }
    }
    void unpack(std::size_t offset, Bytes packed) const noexcept {
        if (layout != nullptr) [[unlikely]] {
            move_rows<false>(offset, {const_cast<std::byte*>(packed.data()), packed.size()});
        } else {
            copy_bytes(base + offset, packed);
        }
    }
    /// Adds the copies that a GPU's copy engine would make for either.
    void plan(Blocks& blocks, std::size_t offset, Bytes packed, bool packs) const;
    /// The launch of our kernel that would do the same. Its layout, if any, must have a table.
    [[nodiscard]] cuda_reg::Packing packing(std::size_t offset, Bytes packed, bool packs,
                                            bool packed_on_device) const {
        return {layout != nullptr ? layout->table() : nullptr,
                base,
                start + offset,
                const_cast<std::byte*>(packed.data()),
                packed.size(),
                packs,
                packed_on_device};
    }
    /// Whether that would be faster.
    [[nodiscard]] bool wants_kernel() const {
        return layout != nullptr && !layout->suits_copy_engine() && layout->table() != nullptr;
    }

  private:
    template <bool packs>
    void move_rows(std::size_t offset, std::span<std::byte> packed) const noexcept;
};

}  // namespace vrdma
