#include "core/copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cassert>
#include <utility>

namespace vrdma {

#ifdef __x86_64__

namespace {

constexpr std::size_t line_size = WholeLines::line;
/// A string copy is slow to start, so less data goes faster by the loop.
bool suits_string_copy(Bytes data) noexcept {
    return processor.has_fast_string_copy && data.size() >= 6144;
}

[[gnu::target("avx2")]] void copy_line(std::byte* to, const std::byte* from) noexcept {
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + 1);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), low);
    asm volatile("" ::: "memory");  // stores that the compiler has swapped are slower
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, high);
}

/// The first and the last copy may overlap the others, which fill whole lines of the target.
///
/// The processor does not fetch far enough ahead for lines that another core has. So this does, at
/// the one end that may have such lines. It fetches nothing past that end, which may be in use.
template <bool fetches_target>
[[gnu::target("avx2")]] void copy_by_lines(std::byte* to, Bytes from) noexcept {
    const std::size_t lead = processor.has_fast_string_copy ? 4096 : 1024;
    const auto fetch = [&](std::size_t offset) {
        fetches_target ? prefetch_to_write(to + offset) : __builtin_prefetch(&from[offset]);
    };
    const std::size_t last = from.size() - line_size;
    for (std::size_t next = line_size; next < std::min(from.size(), lead); next += line_size) {
        fetch(next);
    }
    copy_line(to, from.data());
    std::size_t done = line_size - to_wire(to) % line_size;
    for (; done + lead < from.size(); done += line_size) {
        fetch(done + lead);
        copy_line(to + done, from.data() + done);
    }
    for (; done < last; done += line_size) {
        copy_line(to + done, from.data() + done);
    }
    copy_line(to + last, from.data() + last);
}

/// The string copy is given whole lines of the target, as it would wait for any other.
void copy_as_string(std::byte* to, Bytes from) noexcept {
    const auto [first, end] = WholeLines(to, from.size());
    if (end < from.size()) {
        prefetch_to_write(to + end);
    }
    void* target = to + first;
    const void* source = from.data() + first;
    std::size_t size = end - first;
    asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(size) : : "memory");
    copy_short(to, from.first(first));
    copy_short(to + end, from.subspan(end));
}

/// Only whole lines can bypass the caches. The parts of lines at both ends are stored last, so that
/// the rest does not queue behind them.
///
/// A load waits for an earlier store to the same place in another page, and these stores are slow
/// to end. So if the target lies less than 2 KiB after the source modulo 4 KiB, the copy runs
/// backward.
[[gnu::target("avx2")]] void stream_lines(std::byte* to, Bytes from) noexcept {
    const auto [first, end] = WholeLines(to, from.size());
    prefetch_to_write(to + from.size() - 1);
    const bool is_backward = (to_wire(to) - to_wire(from.data())) % 4096 < 2048;
    const std::size_t step = is_backward ? -sizeof(__m256i) : sizeof(__m256i);
    const std::size_t stop = is_backward ? first + step : end;
    for (std::size_t next = is_backward ? end + step : first; next != stop; next += step) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + next),
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&from[next])));
    }
    copy_short(to, from.first(first));
    copy_short(to + end, from.subspan(end));
    _mm_sfence();
}

}  // namespace

void copy_long(std::byte* to, Bytes from) noexcept {
    if (!processor.has_own_copy_loop) {
        std::memcpy(to, from.data(), from.size());
    } else if (suits_string_copy(from)) {
        copy_as_string(to, from);
    } else {
        copy_by_lines<false>(to, from);
    }
}

void copy_for_peer(std::byte* to, Bytes from, bool is_far) noexcept {
    if (!processor.has_own_copy_loop) {
        std::memcpy(to, from.data(), from.size());
    } else if (is_far) {
        stream_lines(to, from);
    } else if (suits_string_copy(from)) {
        copy_as_string(to, from);
    } else {
        copy_by_lines<true>(to, from);
    }
}

void stream_rows(std::byte* to, std::uint64_t address, std::size_t width, std::size_t height,
                 std::ptrdiff_t stride) noexcept {
    constexpr std::size_t word = sizeof(std::uint64_t);
    assert((to_wire(to) | width) % word == 0);
    const auto stream_word = [&](const std::byte* from) {
        _mm_stream_si64(reinterpret_cast<long long*>(to), load<long long>({from, word}));
        to += word;
    };
    if (width == word) {
        for (; height > 0; --height, address += stride) {
            stream_word(from_wire(address));
        }
    }
    for (; height > 0; --height, address += stride) {
        const std::byte* from = from_wire(address);
        const std::byte* const end = from + width;
        if (to_wire(to) % sizeof(__m128i) != 0) {
            stream_word(std::exchange(from, from + word));
        }
        for (; from + word < end; from += sizeof(__m128i), to += sizeof(__m128i)) {
            _mm_stream_si128(reinterpret_cast<__m128i*>(to),
                             _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
        }
        if (from < end) {
            stream_word(from);
        }
    }
}

void end_streaming() noexcept {
    _mm_sfence();
}

#else

void stream_rows(std::byte* to, std::uint64_t address, std::size_t width, std::size_t height,
                 std::ptrdiff_t stride) noexcept {
    for (; height > 0; --height, address += stride, to += width) {
        std::memcpy(to, from_wire(address), width);
    }
}

void end_streaming() noexcept {}

void copy_long(std::byte* to, Bytes from) noexcept {
    std::memcpy(to, from.data(), from.size());
}

void copy_for_peer(std::byte* to, Bytes from, bool /*is_far*/) noexcept {
    copy_long(to, from);
}

#endif

}  // namespace vrdma
