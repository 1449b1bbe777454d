#include "lanes/ring.hpp"

#include <thread>

#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

Tag tag_for(std::uint64_t seed) {
    return static_cast<Tag>(seed) != tag::pooled ? static_cast<Tag>(seed) : 0;
}

struct Ring {
    Ring(std::size_t capacity, std::size_t max_message)
        : memory(RingLayout::footprint(capacity, max_message)),
          writer(memory.data(), capacity, control),
          reader(memory.data(), capacity, control, max_message) {}

    bool write(std::size_t size, std::uint64_t seed) {
        std::byte* room = writer.reserve(size);
        if (room != nullptr) {
            bench::fill_pattern({room, size}, seed);
            writer.commit(tag_for(seed), size);
        }
        return room != nullptr;
    }

    bool read(std::size_t size, std::uint64_t seed) {
        return reader.read([&](RingMessage message) {
            EXPECT_EQ(message.tag, tag_for(seed));
            EXPECT_TRUE(is_message(message.bytes, size, seed));
        });
    }

    RingControl control{};
    std::vector<std::byte> memory;  // of the exact size, so that ASan sees an overrun
    RingWriter writer;
    RingReader reader;
};

TEST(Ring, TakesAtOnceAnyMessageThatFitsOneLineAndNoOthers) {
    Ring ring(4 * kib, 100);
    std::array<std::byte, 60> bytes{};
    for (std::size_t size = 0; size < bytes.size(); ++size) {
        const auto message = std::span(bytes).first(size);
        bench::fill_pattern(message, size);
        const bool taken = ring.writer.write_short(
            tag_for(size), size, [&](std::byte* room) { copy_short(room, message); });
        ASSERT_EQ(taken, size > 0 && size <= RingLayout::line - RingLayout::word) << size;
        ASSERT_TRUE(taken || ring.write(size, size));
        ASSERT_TRUE(ring.read(size, size));
    }
    std::size_t count = 0;
    while (ring.writer.write_short(0, 0, [](std::byte*) {}) || ring.write(0, 0)) {
        ++count;
    }
    EXPECT_EQ(count, 4 * kib / RingLayout::cell) << "a full ring takes no more";
}

TEST(Ring, CopiesOfAnySizeAreRightWhereverTheTargetLiesInALine) {
    enum class Reader { self, near, far };
    std::vector<std::byte> memory(16 * kib);
    for (std::size_t turn = 0; turn < 3 * every_make.size(); ++turn) {
        const ProcessorAs chosen(every_make.at(turn / 3));
        const auto reader = static_cast<Reader>(turn % 3);
        for (std::size_t size = reader == Reader::self ? 0 : RingLayout::line + 1; size <= 5000;
             size += size < 300 ? 1 : 469) {
            for (std::size_t shift = 0; shift <= 64; ++shift) {
                const std::span source = std::span(memory).first(size);
                bench::fill_pattern(source, shift);
                // A copy for a far reader runs backward at one of these distances.
                std::byte* target = &memory[(size % 2 == 0 ? 8 : 7) * kib + shift];
                target[-1] = target[size] = std::byte{7};
                reader == Reader::self ? copy_bytes(target, source)
                                       : copy_for_peer(target, source, reader == Reader::far);
                ASSERT_TRUE(is_message({target, size}, size, shift));
                ASSERT_TRUE(target[-1] == std::byte{7} && target[size] == std::byte{7});
            }
        }
    }
}

TEST(DistanceGauge, NeedsThreeSlowSamplesInARowToSayFarAndOneFastOneToSayNear) {
    const auto is_far_after = [](std::initializer_list<int> samples) {
        DistanceGauge gauge;
        for (const int time : samples) {
            gauge.note(time > 0 ? std::optional(std::chrono::nanoseconds(time)) : std::nullopt);
        }
        return gauge.is_far();
    };
    EXPECT_FALSE(is_far_after({}));
    EXPECT_FALSE(is_far_after({9000, 9000, 30, 9000, 9000}));
    EXPECT_TRUE(is_far_after({115, 115, 0, 115, 115, 0}));
    EXPECT_FALSE(is_far_after({115, 115, 115, 30}));
}

TEST(DistanceGauge, SamplesSeldomOnceItIsSure) {
    for (const int time : {30, 115}) {
        DistanceGauge gauge;
        int samples = 0;
        for (std::size_t sent = 0; sent < 16 * mib; sent += kib) {
            if (gauge.wants_sample(kib)) {
                gauge.note(std::chrono::nanoseconds(time));
                ++samples;
            }
        }
        EXPECT_NEAR(samples, 33, 2) << time;
    }
}

TEST(Ring, JoinsAHeadAndABodyWhereverTheFirstLineEnds) {
    Ring ring(4 * kib, 0);
    for (std::size_t size = 0; size < 3 * RingLayout::line; ++size) {
        for (std::size_t head = 0; head <= size; ++head) {
            std::vector<std::byte> message(size);
            std::vector<std::byte> room(size);
            bench::fill_pattern(message, head);
            ring.writer.fill(room.data(), Bytes(message).first(head), Bytes(message).subspan(head));
            ASSERT_EQ(room, message) << head << " of " << size;
        }
    }
}

TEST(Ring, ActsAsAQueueUnderAnyMixOfSizesAndTurns) {
    auto random = seeded_random();
    // The third has messages over its capacity, and the last has room for gaps.
    for (const auto& [capacity, max_message] :
         {std::pair(4 * kib, 100UL), {4 * kib, 3000}, {4 * kib, 10'000}, {64 * kib, 3000}}) {
        Ring ring(capacity, max_message);
        std::deque<std::size_t> sizes;
        std::uint64_t read = 0;
        for (int turn = 0; turn < 20'000; ++turn) {
            const std::size_t size = random() % (max_message + 1);
            if (random() % 2 == 0) {
                if (ring.write(size, read + sizes.size())) {
                    sizes.push_back(size);
                }
                ASSERT_FALSE(sizes.empty()) << "an empty ring takes any message";
            } else if (sizes.empty()) {
                ASSERT_FALSE(ring.read(0, 0));
            } else {
                ASSERT_TRUE(ring.read(sizes.front(), read++));
                sizes.pop_front();
            }
        }
    }
}

TEST(Ring, LeavesGapsOnlyWhileHalfOfItIsFreeAndNeverBetweenChunks) {
    constexpr std::size_t size = kib - RingLayout::word;
    const auto burst = [](bool leaves_gaps, Tag tag) {
        const ProcessorAs chosen(leaves_gaps ? Processor::Make::amd : Processor::Make::other);
        Ring ring(64 * kib, size);
        int count = 0;
        while (ring.write(size, tag)) {
            ++count;
        }
        while (ring.read(size, tag)) {
        }
        EXPECT_TRUE(ring.writer.is_drained());
        return count;
    };
    EXPECT_EQ(burst(false, tag::eager), 64);
    EXPECT_EQ(burst(true, tag::chunk), 64);
    EXPECT_EQ(burst(true, tag::eager), 45)
        << "ten with gaps of nearly 2 KiB, and the rest with none";
}

TEST(Ring, AnnouncesOneMessageForEachTimeThatItIsAsked) {
    Ring ring(4 * kib, 100);
    int announced = 0;
    ring.writer.announce = [&] { ++announced; };
    ASSERT_TRUE(ring.write(8, 0));
    EXPECT_EQ(announced, 0);
    ring.control.wants_announcement = true;
    ASSERT_TRUE(ring.write(100, 1) && ring.write(8, 2));
    EXPECT_EQ(announced, 1);
}

TEST(Ring, FollowsNoPointerPastTheEndOfThePool) {
    Ring ring(4 * kib, kib);
    const std::vector<std::byte> pool(2 * kib);
    ring.reader.read_pool(pool);
    ASSERT_TRUE(ring.writer.has_room(kib));
    for (const std::size_t offset : {kib, kib + 1}) {
        ring.writer.commit_pointer(1, offset, kib);
        ASSERT_TRUE(ring.reader.read(
            [&](RingMessage message) { EXPECT_EQ(message.tag, offset == kib ? 1 : tag::pooled); }));
    }
}

TEST(Ring, NeverTakesOldPayloadForAHeader) {
    constexpr std::size_t capacity = 4 * kib;
    Ring ring(capacity, capacity);
    // Each cell of this payload holds the stamp that the cell will need on the next lap.
    std::byte* room = ring.writer.reserve(capacity - RingLayout::word);
    for (std::uint64_t cell = 1; cell < capacity / RingLayout::cell; ++cell) {
        const std::uint64_t stamp = capacity / RingLayout::cell + cell + 1;
        std::memcpy(room + cell * RingLayout::cell - RingLayout::word, &stamp, sizeof stamp);
    }
    ring.writer.commit(0, capacity - RingLayout::word);
    ASSERT_TRUE(ring.reader.read([](RingMessage) {}));
    for (std::uint64_t i = 0; i < capacity / RingLayout::cell; ++i) {
        ASSERT_TRUE(ring.write(8, i));
        ASSERT_TRUE(ring.read(8, i));
        ASSERT_FALSE(ring.reader.read([](RingMessage) {}));
    }
}

TEST(Ring, WorksBetweenTwoThreads) {
    constexpr std::uint64_t count = 200'000;
    Ring ring(4 * kib, 500);
    const std::jthread writer([&] {
        for (std::uint64_t i = 0; i < count; ++i) {
            while (!ring.write(i * 7 % 500, i)) {
                std::this_thread::yield();
            }
        }
    });
    for (std::uint64_t i = 0; i < count; ++i) {
        while (!ring.read(i * 7 % 500, i)) {
            std::this_thread::yield();
        }
    }
}

}  // namespace
}  // namespace vrdma::test
