// Peers that finalize or are lost, and communicators that are revoked.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using Endings = EveryLane;

constexpr std::size_t named = World::communicators - 1;

/// Has rank 1 finalize, and rank 0 notice that before it has read anything more.
void lose_rank_1(World& world) {
    Peer& peer = world[0].rank.meet(world[1].rank);
    world.finalize(1);
    ASSERT_TRUE(world.run([&] {
        peer.lane.probe(peer);
        return peer.lost;
    }));
}

TEST_P(Endings, AllThatAPeerSentOrAcknowledgedBeforeItLeftArrives) {
    constexpr int count = 20;
    World world(2, settings);
    world.flush(0, 1);
    const Post& send = world[0].send(1, 0, 8, 1, {.synchronous = true});
    const Post& receive = world[1].receive({0, 0}, 8);
    ASSERT_TRUE(run({&world[1].rank}, [&] { return receive.ended.load(); }));
    for (int i = 0; i < count; ++i) {
        world[1].send(0, 0, 100, i, {named});
    }
    // A rank cannot leave with more than the lane's window, which on some devices is short.
    const Peer& peer = world[1].rank.meet(world[0].rank);
    ASSERT_TRUE(world.run([&] { return world[1].posts.back().ended && peer.backlog.empty(); }));
    ASSERT_NO_FATAL_FAILURE(lose_rank_1(world));
    EXPECT_TRUE(send.ended && send.outcome == Outcome::done);
    for (int i = 0; i < count; ++i) {
        EXPECT_TRUE(world[0].receive({1, 0}, 100, {named}).holds(100, i));
    }
    EXPECT_TRUE(world[0].rank.failures.empty());
}

TEST_P(Endings, APeerThatHasLeftFailsOnlyACallThatWouldWaitForEver) {
    World world(2, settings);
    world.flush(0, 1);
    Post& cancelled = world[0].receive({1, 0}, 8);
    Post& awaited = world[0].receive({1, 0}, 8);
    ASSERT_NO_FATAL_FAILURE(lose_rank_1(world));
    EXPECT_EQ(world[0].probe({1, 0}).outcome, Outcome::done);
    world[0].matcher.cancel(cancelled);
    EXPECT_EQ(cancelled.outcome, Outcome::cancelled);
    EXPECT_TRUE(world[0].rank.failures.empty());

    world[0].blocked_on = &awaited;
    ASSERT_TRUE(world.finish(awaited));
    EXPECT_EQ(awaited.outcome, Outcome::failed);
    EXPECT_EQ(world[0].probe({1, 0}, {.blocking = true}).outcome, Outcome::failed);
    EXPECT_EQ(world[0].receive({1, 0}, 8, {.blocking = true}).outcome, Outcome::failed);
    EXPECT_EQ(world[0].send(1, 0, 8, 0).outcome, Outcome::failed);
    EXPECT_EQ(world[0].rank.failures.size(), 1);
}

TEST_P(Endings, ALostPeerFailsJustTheRequestsThatInvolveIt) {
    World world(3, settings);
    world.flush(0, 1);
    const Post& receive = world[0].receive({1, 0}, 8);
    const Post& wildcard = world[0].receive({matching::any_source, 0}, 8);
    const Post& send = world[0].send(1, 0, 100 * kib, 1, {.synchronous = true});
    Peer& culprit = world[1].rank.meet(world[0].rank);
    ASSERT_TRUE(world.run([&] {
        return BtlFace(world[1].rank.transport).send_now(culprit, tag::chunk, 1, [](std::byte*) {});
    }));
    ASSERT_TRUE(world.run([&] { return receive.ended && send.ended; }));
    EXPECT_TRUE(world[0].rank.failed_with("bad-message"));
    EXPECT_EQ(receive.outcome, Outcome::failed);
    EXPECT_EQ(send.outcome, Outcome::failed);
    EXPECT_EQ(world[0].send(1, 0, 8, 1).outcome, Outcome::failed);
    EXPECT_EQ(world[0].receive({1, 0}, 8).outcome, Outcome::failed);
    EXPECT_EQ(world[0].probe({1, 0}).outcome, Outcome::failed);
    world[2].send(0, 0, 8, 2);
    ASSERT_TRUE(world.finish(wildcard));
    EXPECT_TRUE(wildcard.holds(8, 2));

    const Peer& lost = world[0].rank.meet(world[1].rank);
    EXPECT_TRUE(world[0].matcher.can_outlive(lost));
    world[0].returns_errors = false;
    EXPECT_FALSE(world[0].matcher.can_outlive(lost));
}

TEST_P(Endings, ARevocationEndsEveryKindOfWaitingSendAndFreesItsMemory) {
    settings.unmatched_limit = 32 * kib;
    for (const std::size_t communicator : {1UL, named}) {
        World world(3, settings);
        for (int i = 0; i < 60; ++i) {
            world[0].send(1, 0, 100UL << i % 11, i, {communicator, i % 2 == 0, i % 3 == 0});
        }
        const Post& receive = world[1].receive({0, 1}, 8, {communicator});
        world[2].matcher.revoke(*world[2].contexts.at(communicator));
        for (const Post& send : world[0].posts) {
            ASSERT_TRUE(world.finish(send));
            EXPECT_TRUE(send.outcome == Outcome::revoked || !send.synchronous);
        }
        ASSERT_TRUE(world.finish(receive));
        EXPECT_EQ(receive.outcome, Outcome::revoked);
        world.flush(0, 1);
        EXPECT_TRUE(world.run([&] { return world[1].rank.counters.unmatched_bytes == 0; }));
    }
}

INSTANTIATE_TEST_SUITE_P(Every, Endings, lanes_between_ranks, lane_name);

}  // namespace
}  // namespace vrdma::test
