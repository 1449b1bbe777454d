#include "datatypes/payload.hpp"

#include "core/memory_checker.hpp"

namespace vrdma {

template <bool packs>
void Payload::move_rows(std::size_t offset, std::span<std::byte> packed) const noexcept {
    assert(device == nullptr);
    std::byte* next = packed.data();
    // These lines are in another core's cache, and short rows would fetch them one after the other.
    constexpr std::size_t line = 64;
    for (std::size_t ahead = 0; ahead < std::min(packed.size(), 64 * line); ahead += line) {
        packs ? prefetch_to_write(next + ahead) : __builtin_prefetch(next + ahead);
    }
    // AddressSanitizer sees only those copies that are calls.
    const bool may_inline = !MemoryChecker::get().is_sanitizer();
    const auto move = [&](std::uint64_t address, std::size_t width, std::size_t height,
                          std::ptrdiff_t stride) {
        auto rows_of = [=](auto size) mutable {
#pragma GCC unroll 4
            for (; height > 0; --height, address += stride, next += size) {
                std::memcpy(packs ? next : from_wire(address), packs ? from_wire(address) : next,
                            size);
            }
        };
        switch (may_inline ? width : 0) {
            case 4:
                rows_of(std::integral_constant<std::size_t, 4>());
                break;
            case 8:
                rows_of(std::integral_constant<std::size_t, 8>());
                break;
            case 16:
                rows_of(std::integral_constant<std::size_t, 16>());
                break;
            default:
                rows_of(width);
        }
        next += width * height;
    };
    layout->walk(to_wire(base), start + offset, packed.size(), move);
}

template void Payload::move_rows<true>(std::size_t, std::span<std::byte>) const noexcept;
template void Payload::move_rows<false>(std::size_t, std::span<std::byte>) const noexcept;

void Payload::copy_between_layouts(const Payload& from) const noexcept {
    std::array<std::byte, 4096> between;  // NOLINT: it is written before it is read
    for (std::size_t done = 0; done < from.size; done += between.size()) {
        const auto part = std::span(between).first(std::min(between.size(), from.size - done));
        from.pack(done, part);
        unpack(done, part);
    }
}

void Payload::plan(Blocks& blocks, std::size_t offset, Bytes packed, bool packs) const {
    auto* next = const_cast<std::byte*>(packed.data());
    const auto add = [&](std::uint64_t address, std::size_t width, std::size_t height,
                         std::ptrdiff_t stride) {
        // A GPU takes rows together only if they ascend and do not overlap.
        const std::size_t together = std::cmp_greater(stride, width) ? height : 1;
        const auto pitch = static_cast<std::size_t>(stride);
        for (std::size_t row = 0; row < height; row += together, next += width * together) {
            std::byte* spread = from_wire(address + row * stride);
            blocks.add(packs ? cuda_reg::Rows{next, spread, width, together, width, pitch}
                             : cuda_reg::Rows{spread, next, width, together, pitch, width});
        }
    };
    if (layout != nullptr) {
        layout->walk(to_wire(base), start + offset, packed.size(), add);
    } else {
        add(to_wire(base) + offset, packed.size(), 1, 0);
    }
}

}  // namespace vrdma
