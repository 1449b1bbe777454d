// Copies to and from the lanes' buffers, without the two slow cases of a plain memcpy().
#pragma once

#include <algorithm>

#include "core/wire.hpp"

namespace vrdma {

[[gnu::always_inline]] inline void prefetch_to_write(const std::byte* address) noexcept {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*address));  // which compilers emit only if asked
#else
    __builtin_prefetch(address, 1);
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

[[gnu::noinline]] inline void copy_long(std::byte* to, Bytes from) noexcept {
    // For long copies glibc uses "rep movsb", which on some processors takes 17 times as long if
    // the target lies just after the source modulo 4 KiB. Sooner or later, a ring's records do.
    constexpr std::size_t span = 4096;
    constexpr std::size_t short_of_that = 2048;
    const bool is_aliased = (to_wire(to) - to_wire(from.data()) - 1) % span < 31;
    const std::size_t step = is_aliased ? short_of_that : from.size();
    for (std::size_t done = 0; done < from.size(); done += step) {
        std::memcpy(to + done, from.data() + done, std::min(step, from.size() - done));
    }
}

/// With no bytes, the pointers may be null.
[[gnu::always_inline]] inline void copy_bytes(std::byte* to, Bytes from) noexcept {
    if (from.size() <= 64) {
        copy_short(to, from);
    } else {
        copy_long(to, from);
    }
}

}  // namespace vrdma
