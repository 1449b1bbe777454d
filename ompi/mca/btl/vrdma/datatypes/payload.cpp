#include "datatypes/payload.hpp"

#include <bit>

#include "core/memory_checker.hpp"

namespace vrdma {
namespace {

/// A row that is longer than the `step`, and at most twice as long, takes two moves of that size.
[[gnu::always_inline]] inline void move_row(std::byte* to, const std::byte* from, std::size_t size,
                                            std::size_t step) {
    std::memcpy(to, from, step);
    if (step < size) {
        std::memcpy(to + size - step, from + size - step, step);
    }
}

}  // namespace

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
        auto rows_of = [=](auto size, auto step) mutable {
#pragma GCC unroll 4
            for (; height > 0; --height, address += stride, next += size) {
                packs ? move_row(next, from_wire(address), size, step)
                      : move_row(from_wire(address), next, size, step);
            }
        };
        const auto in_steps_of = [&](auto step) {
            width == step ? rows_of(step, step) : rows_of(width, step);
        };
        switch (may_inline ? std::bit_floor(width) : 0) {
            case 4:
                in_steps_of(std::integral_constant<std::size_t, 4>());
                break;
            case 8:
                in_steps_of(std::integral_constant<std::size_t, 8>());
                break;
            case 16:
                in_steps_of(std::integral_constant<std::size_t, 16>());
                break;
            case 32:
                in_steps_of(std::integral_constant<std::size_t, 32>());
                break;
            default:
                rows_of(width, width);
        }
        next += width * height;
    };
    layout->walk(to_wire(base), start + offset, packed.size(), move);
}

template void Payload::move_rows<true>(std::size_t, std::span<std::byte>) const noexcept;
template void Payload::move_rows<false>(std::size_t, std::span<std::byte>) const noexcept;

/// Only whole cache lines can bypass the caches, and only by aligned words. Rows that are not made
/// of those are first packed side by side.
void Payload::pack_for_far_peer(std::byte* to) const noexcept {
    assert(layout != nullptr && size > 2 * WholeLines::line);
    const auto [first, end] = WholeLines(to, size);
    std::byte* next = to + first;
    prefetch_to_write(to + size - 1);
    if (processor.has_own_copy_loop && layout->has_whole_words() &&
        (start + first) % sizeof(std::uint64_t) == 0) {
        const auto stream = [&](std::uint64_t address, std::size_t width, std::size_t height,
                                std::ptrdiff_t stride) {
            stream_rows(std::exchange(next, next + width * height), address, width, height, stride);
        };
        layout->walk(to_wire(base), start + first, end - first, stream);
    } else {
        std::array<std::byte, std::size_t{17} << 10U> between;  // NOLINT: written before it is read
        for (std::size_t done = first; done < end; done += between.size()) {
            const auto part = std::span(between).first(std::min(between.size(), end - done));
            pack(done, part);
            copy_for_peer(to + done, part, true);
        }
    }
    pack(end, {to + end, size - end});
    pack(0, {to, first});
    end_streaming();
}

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
