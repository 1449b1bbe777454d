// All that vrdma does differently from one make of processor to another. Each choice is right on
// any processor, and only faster on some.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vrdma {

struct Processor {
    enum class Make : std::uint8_t { other, amd, amd_from_zen_5 };
    static Processor of(Make make) noexcept;

    /// From about 2 KiB on, glibc copies with "rep movsb". Up to AMD's Zen 4, that takes a third
    /// longer unless both ends are aligned alike, which data behind a header is not. It takes 17
    /// times as long if the target lies just after the source modulo 4 KiB.
    bool has_own_copy_loop;
    /// From Zen 5 on, "rep movsb" has neither fault, and writes whole lines without fetching them
    /// first. Such a core also keeps four times as many lines on their way.
    bool has_fast_string_copy;
    /// Between chiplets, data travels twice as fast through memory as from cache to cache.
    bool has_chiplets;
    /// A core that copies a message goes on to fetch the lines behind it. The writer would have to
    /// take those back for its next message, so it leaves a gap.
    bool fetches_past_messages;
    /// A reader that polls with no pause takes a line from the writer that is filling it. Such a
    /// reader also gains by fetching the lines that it expects to need.
    bool polls_with_pauses;
    /// It does so for messages up to this size, as it would take a longer one from under its
    /// writer.
    std::size_t longest_fetched;
    /// A writer on another chiplet stores past the caches, and is hardly held up by that.
    std::size_t longest_fetched_from_afar;
    /// Within a node a longer message goes in pieces of at least this size, so that its two copies
    /// overlap. A reader that fetches any message's lines as they land needs no pieces for that,
    /// and each would cost its writer a wait.
    std::size_t shortest_piece;
    /// Up to this size, a message within a node is faster as two copies that overlap than as one
    /// copy by the kernel, which pins each page.
    std::size_t longest_copied_twice;
    /// The same for an access to a window on another chiplet. Its two copies go through memory,
    /// while the kernel's may stay in the caches.
    std::size_t longest_accessed_from_afar;
};

/// This machine's. A test may replace it while no transport exists.
extern Processor processor;

}  // namespace vrdma
