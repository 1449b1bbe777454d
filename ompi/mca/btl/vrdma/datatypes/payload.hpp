// A buffer of the program's, described once for all that move its bytes: which kind of memory it
// is, and where its data lies.
#pragma once

#include <cassert>

#include "core/copy.hpp"
#include "datatypes/blocks.hpp"
#include "datatypes/layout.hpp"

namespace vrdma {

struct Payload {
    /// The buffer's first byte. If it has a layout, the address from which the layout's offsets
    /// count.
    std::byte* base = nullptr;
    std::size_t size = 0;                    // when packed
    const Layout* layout = nullptr;          // null if it has no gaps
    cuda_reg::GpuContext* device = nullptr;  // null for host memory
    /// An event that ends when the kernels that were launched before the MPI call have run. Null
    /// once they have.
    cuda_reg::GpuEvent* kernels = nullptr;
    bool broken = false;              // that event has failed, so the contents cannot be trusted
    cuda_reg::StreamName stream = 0;  // on which those kernels are
    std::size_t start = 0;            // the layout's packed bytes that come before it

    /// Bytes that will only be read.
    static Payload of(Bytes bytes) noexcept {
        return {const_cast<std::byte*>(bytes.data()), bytes.size()};
    }

    /// A payload for `length` of the packed bytes, from `offset` on. It waits for no kernels.
    [[nodiscard]] Payload part(std::size_t offset, std::size_t length) const noexcept {
        assert(offset + length <= size);
        if (length == 0) {
            return {};
        }
        return layout == nullptr
                   ? Payload{base + offset, length, nullptr, device}
                   : Payload{base, length, layout, device, {}, {}, {}, start + offset};
    }

    /// Whether it is host memory without gaps.
    [[nodiscard]] bool is_plain() const noexcept { return layout == nullptr && device == nullptr; }

    /// These two copy between a host payload and packed bytes, starting at `offset` in the packed
    /// data.
    void pack(std::size_t offset, std::span<std::byte> packed) const noexcept {
        if (layout != nullptr) [[unlikely]] {
            move_rows<true>(offset, packed);
        } else {
            copy_bytes(packed.data(), {base + offset, packed.size()});
        }
    }
    [[gnu::always_inline]] void unpack(std::size_t offset, Bytes packed) const noexcept {
        if (layout != nullptr) [[unlikely]] {
            move_rows<false>(offset, {const_cast<std::byte*>(packed.data()), packed.size()});
        } else {
            copy_bytes(base + offset, packed);
        }
    }
    /// As copy_for_peer() to a far core, for all of a host payload that has a layout. It is longer
    /// than two cache lines.
    [[gnu::noinline]] void pack_for_far_peer(std::byte* to) const noexcept;
    /// Copies all of another host payload into this one. Both may have gaps.
    void copy_from(const Payload& from) const noexcept {
        if (layout == nullptr) {
            from.pack(0, {base, from.size});
        } else if (from.layout == nullptr) {
            unpack(0, {from.base, from.size});
        } else {
            copy_between_layouts(from);
        }
    }

    /// Adds the copies with which a GPU's copy engine would pack or unpack those bytes.
    void plan(Blocks& blocks, std::size_t offset, Bytes packed, bool packs) const;
    /// Describes the launch of our kernel that would do the same. The layout, if any, must have a
    /// table.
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
    /// Whether our kernel would be faster than the copy engine.
    [[nodiscard]] bool wants_kernel() const {
        return layout != nullptr && !layout->suits_copy_engine() && layout->table() != nullptr;
    }

  private:
    void copy_between_layouts(const Payload& from) const noexcept;
    template <bool packs>
    void move_rows(std::size_t offset, std::span<std::byte> packed) const noexcept;
};

}  // namespace vrdma
