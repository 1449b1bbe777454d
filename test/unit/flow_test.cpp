// The matching layer's flow control.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

class Flow : public EveryLane {
  protected:
    static constexpr std::size_t limit = 64 * kib;
    static constexpr std::size_t medium = 10'000;

    Flow() { settings.unmatched_limit = limit; }

    /// One of ranks 0 and 1 sends the other the patterns from 0 up. Returns the last send.
    static Post& send_row(World& world, int count, std::size_t size, int from = 0) {
        for (int i = 0; i < count - 1; ++i) {
            world[from].send(1 - from, 0, size, i);
        }
        return world[from].send(1 - from, 0, size, count - 1);
    }
    static void expect_row(World& world, int count, std::size_t size) {
        for (int i = 0; i < count; ++i) {
            const Post& receive = world[1].receive({0, 0}, size);
            int turns = 0;
            ASSERT_TRUE(world.run([&] { return ++turns > 4 && receive.ended; }));
            ASSERT_TRUE(receive.holds(size, i));
        }
    }
    /// For much longer than a loan takes.
    static void linger(World& world) {
        const Millis until = now() + Millis(150);
        ASSERT_TRUE(world.run([&] { return now() > until; }));
    }
    /// What an envelope holds of the receiver's memory.
    static constexpr std::size_t envelopes(int count) {
        return count * matching::cost_of(sizeof(matching::Announcement));
    }
};

TEST_P(Flow, ASenderThatOutrunsItsReceiverIsHeldWithinTheLimit) {
    World world(2, settings);
    send_row(world, 100, medium);
    expect_row(world, 100, medium);
    EXPECT_LE(world[1].rank.counters.unmatched_peak, limit + 2 * medium + envelopes(100));
    EXPECT_EQ(world[1].rank.counters.unmatched_bytes, 0);
    EXPECT_EQ(world[1].rank.counters.loans, 0);
}

TEST_P(Flow, AReceiverThatWaitsForSomeoneElseLendsNothing) {
    World world(3, settings);
    world[1].receive({0, 1}, 8);
    world[1].blocked_on = &world[1].receive({2, 0}, 8);
    world[0].blocked_on = &send_row(world, 100, medium);
    linger(world);
    world[1].blocked_on = &world[1].receive({matching::any_source, 2}, 8);
    linger(world);
    EXPECT_LE(world[1].rank.counters.unmatched_peak, limit + medium + envelopes(100));
    expect_row(world, 100, medium);
}

TEST_P(Flow, AMessageBehindMoreThanTheLimitArrivesWithoutTheirData) {
    World world(2, settings);
    send_row(world, 100, medium);
    world[0].send(1, 1, medium, 7);
    Post& receive = *(world[1].blocked_on = &world[1].receive({0, 1}, medium));
    ASSERT_TRUE(world.finish(receive));
    EXPECT_TRUE(receive.holds(medium, 7));
    EXPECT_LE(world[1].rank.counters.unmatched_peak, limit + medium + envelopes(100));
}

TEST_P(Flow, ShortSendsEndThoughTheirReceiverWaitsForNoneOfThem) {
    World world(2, settings);
    ASSERT_TRUE(world.finish(send_row(world, 400, 1000)));
    EXPECT_GT(world[1].rank.counters.loans, 2);
    expect_row(world, 400, 1000);
}

TEST_P(Flow, ALoanForShortSendsLetsNoLongerOneThrough) {
    World world(2, settings);
    ASSERT_TRUE(world.finish(send_row(world, 70, 1000)));
    world.flush(1, 0);
    const Post& longer = world[0].send(1, 1, medium, 0);
    linger(world);
    EXPECT_FALSE(longer.ended);
}

TEST_P(Flow, TwoRanksThatAreBlockedOnEachOtherLendAsMuchAsItTakes) {
    World world(2, settings);
    for (int rank = 0; rank < 2; ++rank) {
        world[rank].blocked_on = &send_row(world, 50, medium, rank);
    }
    // As in a barrier, the first to end goes on to wait for the other.
    ASSERT_TRUE(
        world.run([&] { return world[0].blocked_on->ended || world[1].blocked_on->ended; }));
    const int first = world[0].blocked_on->ended ? 0 : 1;
    world[first].blocked_on = &world[first].receive({1 - first, 1}, 8);
    ASSERT_TRUE(world.finish(*world[1 - first].blocked_on));
    expect_row(world, 50, medium);
}

TEST_P(Flow, OutstandingSynchronousSendsTakeNoCreditAndHaveTheirPeerProbedOnce) {
    World world(2, settings);
    for (int i = 0; i < 2000; ++i) {
        world[0].send(1, 0, 4, i, {.synchronous = true});
    }
    world.flush(0, 1);
    EXPECT_TRUE(world.finish(world[0].send(1, 1, medium, 0)));
    EXPECT_EQ(world[1].rank.counters.loans, 0);
    EXPECT_EQ(ReportFace(world[0].rank.transport).awaited_peers().size(), 1);
}

INSTANTIATE_TEST_SUITE_P(Every, Flow, lanes_between_ranks, lane_name);

}  // namespace
}  // namespace vrdma::test
