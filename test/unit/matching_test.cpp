// The matching layer's protocols and flow control. ordering_test.cpp has its rules of order.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using Matching = EveryLane;

constexpr std::array sizes{1UL, 100UL, 10 * kib, 100 * kib};

TEST_P(Matching, AShortReceiveIsTruncatedAndNothingPastItChanges) {
    World world(2, settings);
    std::uint64_t seed = 0;
    for (const std::size_t size : sizes) {
        for (unsigned bits = 0; bits < 16; ++bits) {
            const bool late = (bits & 1U) != 0;
            const std::size_t room = (bits & 2U) != 0 ? size - 1 : size / 3;
            const Post& send = world[0].send(1, 0, size, ++seed, {.packed = (bits & 4U) != 0});
            if (late) {
                world.flush(0, 1);
            }
            const Post& receive = world[1].receive({0, 0}, room, {.packed = (bits & 8U) != 0});
            ASSERT_TRUE(world.run([&] { return send.ended && receive.ended; }));
            EXPECT_EQ(send.outcome, Outcome::done);
            EXPECT_EQ(receive.outcome, Outcome::truncated);
            EXPECT_TRUE(receive.holds(room, seed)) << size << ", case " << bits;
        }
    }
}

TEST_P(Matching, ASynchronousSendEndsOnlyOnceMatched) {
    World world(2, settings);
    for (const std::size_t size : sizes) {
        const Post& send = world[0].send(1, 0, size, 1, {.synchronous = true});
        world.flush(0, 1);
        world.flush(1, 0);
        EXPECT_FALSE(send.ended) << size;
        const Post& receive = world[1].receive({0, 0}, size);
        ASSERT_TRUE(world.run([&] { return send.ended && receive.ended; }));
        EXPECT_TRUE(receive.holds(size, 1));
    }
}

TEST_P(Matching, AMessageWaitsForACommunicatorThatIsYetToBeOpened) {
    World world(2, settings);
    for (const std::size_t communicator : {1UL, World::communicators - 1}) {
        world[0].send(1, 0, 8, 1, {communicator});
        world.flush(0, 1);
        world.close(1, communicator);
        EXPECT_EQ(world[1].rank.counters.unmatched_bytes, 0) << "closing drops what is unmatched";
        world[0].send(1, 0, 8, 2, {communicator});
        world.flush(0, 1);
        world.open(1, communicator);
        EXPECT_TRUE(world[1].receive({0, 0}, 8, {communicator}).holds(8, 2));
    }
}

TEST_P(Matching, ASenderThatOutrunsItsReceiverIsHeldWithinTheLimit) {
    settings.unmatched_limit = 32 * kib;
    constexpr int count = 400;
    constexpr std::size_t size = 1000;
    World world(2, settings);
    world.flush(0, 1);
    world.flush(1, 0);
    for (int i = 0; i < count; ++i) {
        world[0].send(1, 0, size, i);
    }
    for (int i = 0; i < count; ++i) {
        const Post& receive = world[1].receive({0, 0}, size);
        int turns = 0;
        ASSERT_TRUE(world.run([&] { return ++turns > 4 && receive.ended; }));
        ASSERT_TRUE(receive.holds(size, i));
    }
    // A machine that stops the test for a while can bring about a loan.
    const Counters& counters = world[1].rank.counters;
    EXPECT_LE(counters.unmatched_peak, (1 + counters.loans) * 32 * kib + 2 * size);
    EXPECT_LE(counters.loans, 2);
}

TEST_P(Matching, AMessageBehindMoreThanTheLimitStillArrives) {
    settings.unmatched_limit = 32 * kib;
    World world(3, settings);
    for (int i = 0; i < 80; ++i) {
        world[0].send(1, 0, 1000, i);
    }
    const Post& last = world[0].send(1, 0, 1000, 0);
    ASSERT_TRUE(world.finish(last)) << "rank 1 waits for nothing of this sender's";
    for (int i = 0; i < 300; ++i) {
        world[0].send(1, 0, 1000, i);
    }
    world[0].send(1, 1, 8, 1);
    ASSERT_TRUE(world.finish(world[1].receive({0, 1}, 8)));
    EXPECT_GT(world[1].rank.counters.loans, 5);
}

TEST_P(Matching, ALostPeerFailsJustTheRequestsThatInvolveIt) {
    World world(3, settings);
    world.flush(0, 1);
    const Post& receive = world[0].receive({1, 0}, 8);
    const Post& wildcard = world[0].receive({matching::any_source, 0}, 8);
    const Post& send = world[0].send(1, 0, 100 * kib, 1, {.synchronous = true});
    Peer& culprit = world[1].rank.meet(world[0].rank);
    ASSERT_TRUE(world.run([&] {
        return world[1].rank.transport.send_now(culprit, tag::tail, 1, [](std::byte*) {});
    }));
    ASSERT_TRUE(world.run([&] { return receive.ended && send.ended; }));
    EXPECT_TRUE(world[0].rank.failed_with("bad-message"));
    EXPECT_EQ(receive.outcome, Outcome::failed);
    EXPECT_EQ(send.outcome, Outcome::failed);
    EXPECT_EQ(world[0].send(1, 0, 8, 1).outcome, Outcome::failed);
    EXPECT_EQ(world[0].receive({1, 0}, 8).outcome, Outcome::failed);
    EXPECT_FALSE(world[0].matcher.can_hear_from(*world[0].contexts[0], 1));
    world[2].send(0, 0, 8, 2);
    ASSERT_TRUE(world.finish(wildcard));
    EXPECT_TRUE(wildcard.holds(8, 2));
}

INSTANTIATE_TEST_SUITE_P(Every, Matching, lanes_between_ranks, lane_name);

TEST(Endpoints, ExistOnlyForRanksThatTalk) {
    World world(3, settings_for("shm"));
    world.flush(0, 1);
    EXPECT_NE(world[0].rank.meet(world[1].rank).endpoint, nullptr);
    EXPECT_EQ(world[0].rank.meet(world[2].rank).endpoint, nullptr);
    EXPECT_EQ(world[0].contexts[1]->endpoints.find(1), nullptr);
}

TEST(Endpoints, AreRefusedToARankThatRunsAnotherPml) {
    World world(1, settings_for("shm"));
    Rank under_ob1(2, settings_for("shm"));
    EXPECT_THROW(world[0].rank.meet(under_ob1), Error);
    EXPECT_THROW(under_ob1.meet(world[0].rank), Error);
}

TEST(ShmPath, TheParameterForcesEitherAndAutoTriesBoth) {
    for (const std::optional<ShmPath> path :
         {std::optional(ShmPath::ring), std::optional(ShmPath::cma), std::optional<ShmPath>()}) {
        Settings settings = settings_for("shm");
        settings.shm_path = path;
        World world(2, settings);
        world.flush(0, 1);
        for (int i = 0; i < 32; ++i) {
            const std::size_t size = i % 2 == 0 ? 100 * kib : 300 * kib;  // the ring holds one
            const Post& send = world[0].send(1, 0, size, i, {.blocking = true});
            const Post& receive = world[1].receive({0, 0}, size);
            ASSERT_TRUE(world.run([&] { return send.ended && receive.ended; }));
            ASSERT_TRUE(receive.holds(size, i));
        }
        LaneCounters& counted = world[1].rank.counters.shm;
        EXPECT_EQ(counted[TransferPath::pushed].count + counted[TransferPath::direct].count, 32);
        EXPECT_EQ(counted[TransferPath::pushed].count > 0, path != ShmPath::cma);
        EXPECT_EQ(counted[TransferPath::direct].count > 0, path != ShmPath::ring);
    }
}

TEST(ShmPath, AReceiveEndsWhileTheSenderOfALongMessageComputes) {
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    for (const std::size_t size : {100 * kib, 200 * kib, 900 * kib}) {
        world[0].send(1, 0, size, 1);
        const Post& receive = world[1].receive({0, 0}, size);
        ASSERT_TRUE(run({&world[1].rank}, [&] { return receive.ended.load(); })) << size;
        EXPECT_TRUE(receive.holds(size, 1));
        world.flush(1, 0);
    }
}

}  // namespace
}  // namespace vrdma::test
