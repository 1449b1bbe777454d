// Layouts, and the gathering of strided copies, against plain lists of blocks.
#include <numeric>

#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

TEST(Blocks, CopyWhatTheSeparateBlocksWouldInTheSameOrder) {
    auto random = seeded_random();
    std::vector<std::byte> from(64 * kib);
    bench::fill_pattern(from, 1);
    std::vector<std::byte> expected(from.size());
    std::vector<std::byte> found(from.size());
    Blocks blocks;
    constexpr std::size_t runs = 300;
    for (std::size_t run = 0; run < runs; ++run) {
        const std::size_t size = 1 + random() % 4;
        const std::size_t pitch = random() % 8;  // rows may overlap
        const std::size_t to = random() % 100;
        const std::size_t start = random() % 100;
        for (std::size_t row = 0; row < run % 20; ++row) {
            blocks.add(&found[to + row * pitch], &from[start + row * size], size);
            std::memcpy(&expected[to + row * pitch], &from[start + row * size], size);
        }
    }
    for (const cuda_reg::Rows& rows : blocks.rows()) {
        ASSERT_TRUE(rows.height == 1 || std::min(rows.to_pitch, rows.from_pitch) >= rows.width);
        for (std::size_t row = 0; row < rows.height; ++row) {
            std::memcpy(rows.to + row * rows.to_pitch, rows.from + row * rows.from_pitch,
                        rows.width);
        }
    }
    EXPECT_EQ(found, expected);
    EXPECT_LT(blocks.rows().size(), 5 * runs);
}

/// A random layout, and the place of each of its bytes. Strides may be negative, and rows overlap.
Layout random_layout(std::mt19937_64& random, int depth, std::vector<std::ptrdiff_t>& places) {
    const auto between = [&](std::ptrdiff_t least, std::ptrdiff_t most) {
        return std::uniform_int_distribution(least, most)(random);
    };
    Layout layout;
    for (std::ptrdiff_t parts = between(1, 3); parts > 0; --parts) {
        const std::ptrdiff_t count = between(1, 4);
        std::ptrdiff_t stride = 4 * between(-4, 10);
        std::vector<std::ptrdiff_t> once;
        if (depth > 0 && between(0, 1) == 0) {
            layout.add(random_layout(random, depth - 1, once), count, stride);
        } else {
            once.resize(between(0, 1) == 0 ? between(1, 70) : 4 * between(1, 4));
            stride = between(0, 4) == 0 ? std::ssize(once) : stride;
            const bool adjoins = !places.empty() && between(0, 2) == 0;
            std::iota(once.begin(), once.end(), adjoins ? places.back() + 1 : between(-20, 20));
            layout.add(once.front(), once.size(), count, stride);
        }
        for (std::ptrdiff_t copy = 0; copy < count; ++copy) {
            std::ranges::transform(once, std::back_inserter(places),
                                   [&](std::ptrdiff_t place) { return place + copy * stride; });
        }
    }
    return layout;
}

TEST(Layout, PacksAndUnpacksAnyStretchOnTheHostAndAsAGpusCopies) {
    auto random = seeded_random();
    for (int round = 0; round < 300; ++round) {
        std::vector<std::ptrdiff_t> places;
        const std::ptrdiff_t extent = 4 * static_cast<std::ptrdiff_t>(random() % 30);
        const Layout layout = random_layout(random, 2, places).repeated(extent);
        std::vector<std::byte> spread(32 * kib);
        bench::fill_pattern(spread, round);
        std::vector<std::byte> expected = spread;
        const std::size_t middle = spread.size() / 2;
        const Payload payload{&spread[middle], 3 * places.size(), &layout};
        const auto byte_at = [&](std::size_t i) -> std::byte& {
            return expected.at(middle + places[i % places.size()] + i / places.size() * extent);
        };

        const std::size_t offset = random() % payload.size;
        std::vector<std::byte> packed(1 + random() % (payload.size - offset));
        for (const bool packs : {true, false}) {
            bench::fill_pattern(packed, 1000 + round);
            Blocks blocks;
            payload.plan(blocks, offset, packed, packs);
            if (round % 2 == 0) {
                blocks.copy();
            } else {
                packs ? payload.pack(offset, packed) : payload.unpack(offset, packed);
            }
            for (std::size_t i = 0; i < packed.size(); ++i) {
                byte_at(offset + i) = packs ? byte_at(offset + i) : packed[i];
                ASSERT_EQ(packed[i], byte_at(offset + i)) << round;
            }
        }
        ASSERT_EQ(spread, expected) << round;
    }
}

TEST(Layout, IsPackedForAFarPeerAsForAnyOther) {
    std::vector<std::byte> spread(512 * kib);
    bench::fill_pattern(spread, 1);
    auto random = seeded_random();
    for (int round = 0; round < 2000; ++round) {
        const ProcessorAs chosen(every_make.at(random() % every_make.size()));
        const std::size_t unit = round % 4 == 0 ? 1 : 8;  // whole words take a way of their own
        Layout inner;
        inner.add(3, unit * (1 + random() % 2), 1 + random() % 3, 19);
        inner.add(100, unit * (1 + random() % 9));
        Layout outer;
        outer.add(std::move(inner), 2, 200);
        outer.add(400, 8 * (1 + random() % 40));
        const Layout layout = std::move(outer).repeated(800);
        const Payload payload = Payload{spread.data(), 24 * kib, &layout}.part(
            unit * (random() % 50), 129 + random() % (round % 5 == 0 ? 20 * kib : 300));

        std::vector<std::byte> expected(payload.size + 128);
        std::vector<std::byte> found = expected;
        const std::size_t shift = unit * random() % 64;
        payload.pack(0, {&expected[shift], payload.size});
        payload.pack_for_far_peer(&found[shift]);
        ASSERT_EQ(found, expected) << round;
    }
}

TEST(Layout, OfABoxIsOneCopyOfThreeDimensions) {
    Layout plane;
    plane.add(0, 8, 100, 64);
    Layout box;
    box.add(std::move(plane), 50, std::ptrdiff_t{64} * 128);
    std::vector<std::byte> spread(mib);
    const std::vector<std::byte> packed(box.size());
    Blocks blocks;
    Payload{spread.data(), box.size(), &box}.plan(blocks, 0, packed, true);
    ASSERT_EQ(blocks.rows().size(), 1U);
    EXPECT_EQ(blocks.rows()[0].depth, 50U);
}

}  // namespace
}  // namespace vrdma::test
