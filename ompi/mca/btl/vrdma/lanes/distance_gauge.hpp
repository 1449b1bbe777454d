// Tells a ring's writer whether its reader is on another chiplet. If so, data is best sent
// through memory, and otherwise from cache to cache.
//
// The distance is measured, because a virtual machine hides it and an unbound rank may move. A
// sample is the time that it takes to load a word which the reader has written since the last load.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

namespace vrdma {

class DistanceGauge {
  public:
    /// A load that has come from the reader, and the word that it found.
    struct Sample {
        std::uint64_t word;
        std::chrono::nanoseconds time;
    };

    static Sample time_load(const std::atomic<std::uint64_t>& word) noexcept;

    /// Counts the bytes of a message, and returns whether a sample is due.
    bool wants_sample(std::size_t size) noexcept {
        bytes_to_sample_ -= static_cast<std::int64_t>(size);
        return bytes_to_sample_ <= 0;
    }
    /// Takes the time of a sample, or nothing if the reader had not written the word.
    void note(std::optional<std::chrono::nanoseconds> time) noexcept;

    [[nodiscard]] bool is_far() const noexcept { return slow_samples_ == slow_samples_needed; }

  private:
    /// An interrupt can make a sample slow, but nothing makes one fast.
    static constexpr unsigned slow_samples_needed = 3;

    std::int64_t bytes_to_sample_ = 0;
    unsigned slow_samples_ = 0;  // in a row
};

}  // namespace vrdma
