#include "lanes/distance_gauge.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>

#include "core/clock.hpp"
#endif

namespace vrdma {
namespace {

// On Zen 3 a load takes about 30 ns from a core of the same chiplet, and 115 ns from any other.
constexpr std::chrono::nanoseconds slow(65);
// A sample costs about as much as copying 4 KiB.
constexpr std::int64_t bytes_between_samples = 512 << 10;
constexpr std::int64_t bytes_between_samples_in_doubt = 32 << 10;

/// Reads the clock once all earlier loads and stores have ended, and before any later one starts.
Clock::time_point read_clock() noexcept {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const Clock::time_point time = Clock::now();
#ifdef __x86_64__
    _mm_lfence();
#endif
    return time;
}

}  // namespace

DistanceGauge::Sample DistanceGauge::time_load(const std::atomic<std::uint64_t>& word) noexcept {
    const Clock::time_point start = read_clock();
    const std::uint64_t found = word.load(std::memory_order_acquire);
    const Clock::time_point loaded = read_clock();
    const Clock::duration clock_cost = read_clock() - loaded;
    return {found, loaded - start - clock_cost};
}

void DistanceGauge::note(std::optional<std::chrono::nanoseconds> time) noexcept {
    if (time) {
        slow_samples_ = *time >= slow ? std::min(slow_samples_ + 1, slow_samples_needed) : 0;
    }
    const bool is_sure = time && (slow_samples_ == 0 || is_far());
    bytes_to_sample_ = is_sure ? bytes_between_samples : bytes_between_samples_in_doubt;
}

}  // namespace vrdma
