// Copies to and from the lanes' buffers, without the slow cases of a plain memcpy().
#pragma once

#include <algorithm>

#include "core/processor.hpp"
#include "core/wire.hpp"

namespace vrdma {

[[gnu::always_inline]] inline void prefetch_to_write(const std::byte* address) noexcept {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*address));  // which compilers emit only if asked
#else
    __builtin_prefetch(address, 1);
#endif
}

/// For a loop that polls memory.
[[gnu::always_inline]] inline void pause_briefly() noexcept {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/// Copies up to 64 bytes as two moves of a fixed size, which may overlap.
template <std::size_t step = 32>
[[gnu::always_inline]] inline void copy_short(std::byte* to, Bytes from) noexcept {
    if (from.size() >= step) {
        std::memcpy(to, from.data(), step);
        std::memcpy(to + from.size() - step, from.data() + from.size() - step, step);
    } else if constexpr (step > 1) {
        copy_short<step / 2>(to, from);
    }
}

/// The offsets between which so many bytes at `to` fill whole lines of 64 bytes.
struct WholeLines {
    static constexpr std::size_t line = 64;

    WholeLines(const std::byte* to, std::size_t size) noexcept
        : first(-to_wire(to) % line), end(size - (size - first) % line) {}

    std::size_t first;
    std::size_t end;
};

/// Copies more than 64 bytes.
void copy_long(std::byte* to, Bytes from) noexcept;

/// Copies at least 64 bytes to memory that another core has read before and will read next. If that
/// core `is_far`, the bytes bypass the caches. Either way they are there before any later store is
/// seen.
void copy_for_peer(std::byte* to, Bytes from, bool is_far) noexcept;

/// Packs rows side by side, past the caches. Their width and the target are multiples of 8 bytes.
/// No other kind of store should go to the target's lines, and end_streaming() must follow.
void stream_rows(std::byte* to, std::uint64_t address, std::size_t width, std::size_t height,
                 std::ptrdiff_t stride) noexcept;
/// Makes those bytes visible before any later store is.
void end_streaming() noexcept;

/// With no bytes, the pointers may be null.
[[gnu::always_inline]] inline void copy_bytes(std::byte* to, Bytes from) noexcept {
    if (from.size() <= 64) {
        copy_short(to, from);
    } else {
        copy_long(to, from);
    }
}

}  // namespace vrdma
