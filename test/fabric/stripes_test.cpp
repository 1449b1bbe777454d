// Several rails at once.
#include "bench/cuda.hpp"
#include "fabric/cluster.hpp"

namespace vrdma::test {
namespace {

using Stripes = Cluster;

TEST_F(Stripes, TwoEqualRailsEachCarryHalfOfEvenTheFirstLargeMessage) {
    bench::cuda::select_gpu(0);
    for (const Place place : {Place::host, Place::device}) {
        for (const Direction direction : {Direction::read, Direction::write}) {
            start({rail(0, 1), rail(1, 1)}, {rail(1, 2), rail(0, 2)});
            // A staged write is a read by the other side.
            if (place == Place::device && direction == Direction::write) {
                of_a = of_b;
            }
            for (const double part : shares(4 * mib + 1, direction, place)) {
                EXPECT_NEAR(part, 0.5, 0.1);
            }
        }
    }
}

TEST_F(Stripes, SmallChunksAreSpreadToo) {
    bench::cuda::select_gpu(0);
    settings.chunk_size = 16 * kib;
    start_two_rails();
    EXPECT_GT(shares(mib, Direction::read, Place::device)[1], 0.1);
}

TEST_F(Stripes, RailsCarryByTheSpeedOfTheirSlowerEnd) {
    Nic slow = rail(1, 2);
    slow.port.active_width = 16;  // two lanes
    start({rail(0, 1), rail(1, 1)}, {rail(0, 2), slow});
    EXPECT_NEAR(shares(4 * mib)[1], 50.0 / 150, 0.02);
}

TEST_F(Stripes, ARailOfUnderHalfTheSpeedOrOfAnotherLinkLayerIsASpare) {
    Nic slow = rail(1, 2);
    slow.port.active_width = 1;
    for (const auto& [first, second] :
         {std::pair(std::vector{rail(0, 1), rail(1, 1)}, std::vector{rail(0, 2), slow}),
          {{fabric::infiniband("ib", 0, 1), roce_rail(1, 1)},
           {fabric::infiniband("ib", 0, 2), roce_rail(1, 2)}}}) {
        start(first, second);
        EXPECT_EQ(shares(4 * mib)[1], 0);
        fabric::set_link(of_a[0], Link::down);
        EXPECT_TRUE(comes_to_carry(1, 1));
    }
}

TEST_F(Stripes, NodesMayHaveUnequalNumbersOfRails) {
    Nic third = rail(0, 3);
    third.name = "third";
    start({rail(0, 1), rail(1, 1), third}, {rail(0, 2), rail(1, 2)});
    const std::vector<double> parts = shares(4 * mib);
    EXPECT_NEAR(parts[0], 0.25, 0.02);  // these two share one port at the far end
    EXPECT_NEAR(parts[2], 0.25, 0.02);
}

TEST_F(Stripes, EverySizeAroundTheCutsArrivesWhole) {
    start_two_rails();
    for (const std::size_t size : {64 * kib - 1, 64 * kib, 64 * kib + 1, 72 * kib + 1, mib - 1}) {
        const std::vector<double> parts = shares(size);
        EXPECT_NEAR(parts[0] + parts[1], 1, 0.001);
    }
}

TEST_F(Stripes, DataFromPeersOnDifferentDevicesLandsInOneRegistration) {
    Pair& pair = start({roce_rail(0, 1), fabric::infiniband("ib", 1, 1)}, {roce_rail(0, 2)});
    fabric::add_node({fabric::infiniband("ib", 1, 3)});
    const Rank same_node_as_b(4, settings);
    Rank third(3, settings);
    Buffer gathered(Place::host, 2 * mib);
    Memory whole =
        BtlFace(pair.a.transport)
            .register_memory(nullptr, gathered.data(), gathered.size(), Access::remote_write);
    std::array parts{Buffer(Place::host, mib), Buffer(Place::host, mib)};
    for (std::size_t i = 0; i < 2; ++i, whole.base += mib) {
        Rank& sender = i == 0 ? pair.b : third;
        Peer& root = sender.meet(pair.a);
        parts[i].fill(0, mib, i);
        sender.start(Direction::write, root, sender.expose(root, parts[i], Access::local_read),
                     whole);
    }
    ASSERT_TRUE(run({&pair.b, &third}, [&] { return pair.b.unfinished + third.unfinished == 0; }));
    for (std::size_t i = 0; i < 2; ++i) {
        EXPECT_EQ(gathered.check(i * mib, mib, i), std::nullopt);
        EXPECT_NEAR(fabric::traffic(of_a[i]).bytes, mib, 1);
    }
}

TEST_F(Stripes, DeviceAtomicsOfAWindowAllRunInOneEvenForAPeerThatCannotReachIt) {
    Pair& pair = start({rail(0, 1), rail(1, 1)}, {rail(1, 2), rail(0, 2)});
    fabric::add_node({rail(1, 3)});
    const Rank same_node_as_b(4, settings);
    Rank third(3, settings);
    Buffer word(Place::host, 8);
    const Memory& window = pair.a.expose(pair.a_to_b, word, Access::all);
    for (int i = 0; i < 50; ++i) {
        for (Rank* rank : {&pair.a, &pair.b, &third}) {
            rank->start(Atomic{1, 1, 0}, rank->meet(pair.a), window);
        }
    }
    ASSERT_TRUE(run({&pair.a, &pair.b, &third},
                    [&] { return pair.a.unfinished + pair.b.unfinished + third.unfinished == 0; }));
    EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), 150U);
    EXPECT_EQ(fabric::traffic(of_a[0]).atomics, 150U);
}

}  // namespace
}  // namespace vrdma::test
