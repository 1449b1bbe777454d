// The matching layer's protocols. ordering_test.cpp has its rules of order.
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

TEST_P(Matching, ALongSendEndsOnlyOnceMatchedOnEitherPath) {
    for (const ShmPath path : {ShmPath::ring, ShmPath::cma}) {
        settings.shm_path = path;
        World world(2, settings);
        world.flush(0, 1);
        const Post& send = world[0].send(1, 0, 64 * kib, 1, {.blocking = true});
        world.flush(0, 1);
        world.flush(1, 0);
        EXPECT_FALSE(send.ended);
        const Post& receive = world[1].receive({0, 0}, 64 * kib);
        ASSERT_TRUE(world.run([&] { return send.ended && receive.ended; }));
        EXPECT_TRUE(receive.holds(64 * kib, 1));
    }
}

TEST_P(Matching, ARankThatHasOnlyHeardFromAPeerStillSendsToItEagerly) {
    World world(2, settings);
    world[0].send(1, 0, 8, 0);
    ASSERT_TRUE(world.finish(world[1].receive({matching::any_source, 0}, 8)));
    EXPECT_TRUE(world.finish(world[1].send(0, 0, 16'000, 1)));
}

INSTANTIATE_TEST_SUITE_P(Every, Matching, lanes_between_ranks, lane_name);

TEST(Endpoints, ExistOnlyForRanksThatTalk) {
    World world(3, settings_for("shm"));
    world.flush(0, 1);
    EXPECT_NE(world[0].rank.meet(world[1].rank).endpoint, nullptr);
    EXPECT_EQ(world[0].rank.meet(world[2].rank).endpoint, nullptr);
    EXPECT_EQ(world[0].contexts[1]->destinations.find(1), nullptr);
}

TEST(Endpoints, AreRefusedToARankThatRunsAnotherPml) {
    World world(1, settings_for("shm"));
    Rank under_ob1(2, settings_for("shm"));
    EXPECT_THROW(world[0].rank.meet(under_ob1), Error);
    EXPECT_THROW(under_ob1.meet(world[0].rank), Error);
}

TEST(ShmPath, TheParameterForcesEither) {
    for (const ShmPath path : {ShmPath::ring, ShmPath::cma}) {
        Settings settings = settings_for("shm");
        settings.shm_path = path;
        World world(2, settings);
        world.flush(0, 1);
        for (int i = 0; i < 32; ++i) {
            const std::size_t size =
                i % 2 == 0 ? 100 * kib : 900 * kib;  // one is pushed, and one streamed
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

TEST(ShmPath, ARankThatHasFallenBehindGetsToPostItsNextReceiveBeforeThatMessageIsCopied) {
    constexpr std::size_t size = 40 * kib;
    Settings settings = settings_for("shm");
    settings.shm_path = ShmPath::ring;
    World world(2, settings);
    world.flush(0, 1);
    world[0].send(1, 0, size, 0);
    world[0].send(1, 0, size, 1);
    for (const int seed : {0, 1}) {
        const Post& receive = world[1].receive({0, 0}, size);
        ASSERT_TRUE(run({&world[1].rank}, [&] { return receive.ended.load(); }));
        EXPECT_TRUE(receive.holds(size, seed));
    }
    EXPECT_LT(world[1].rank.counters.unmatched_peak, size);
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

TEST(Protocols, DependOnTheProcessorAndAreDescribed) {
    for (const bool is_amd : {false, true}) {
        const ProcessorAs chosen(is_amd ? Processor::Make::amd : Processor::Make::other);
        World world(2, settings_for("shm"));
        world.flush(0, 1);
        const std::vector lines =
            ReportFace(world[0].rank.transport).describe_sends(world[0].rank.meet(world[1].rank));
        ASSERT_EQ(lines.size(), 4);
        EXPECT_TRUE(lines[0].starts_with("host: eager up to")) << lines[0];
        EXPECT_NE(lines[0].find(is_amd ? "then streamed" : "then read by the receiver"),
                  std::string::npos)
            << lines[0];
    }
}

TEST(Probes, LeaveAMessageInItsRingSoThatItIsCopiedOnce) {
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    world[1].probe({0, 7});
    const std::uint64_t before = world[1].rank.counters.unmatched_peak;
    world[0].send(1, 7, 3000, 1);
    const matching::Probe found = world[1].probe({0, 7});
    EXPECT_TRUE(found.is_over);
    EXPECT_EQ(found.status.size, 3000U);
    const Post& receive = world[1].receive({0, 7}, 3000);
    ASSERT_TRUE(world.finish(receive));
    EXPECT_TRUE(receive.holds(3000, 1));
    EXPECT_LT(world[1].rank.counters.unmatched_peak, before + 3000);
}

TEST(Probes, WithAWildcardLeaveTheDataInItsRingAndKeepItsTurn) {
    World world(3, settings_for("shm"));
    world.flush(0, 1);
    world.flush(2, 1);
    const Pattern any{matching::any_source, 7};
    world[1].probe(any);
    world[2].send(1, 7, 3000, 1);
    EXPECT_EQ(world[1].probe(any).status.source, 2);
    const matching::Message* found = world[1].contexts[0]->unexpected.find(any);
    ASSERT_NE(found, nullptr);
    EXPECT_FALSE(found->is_whole) << "its data has been copied";

    world[0].send(1, 7, 3000, 2);
    for (const std::uint64_t seed : {1, 2}) {
        const Post& receive = world[1].receive(any, 3000);
        ASSERT_TRUE(world.finish(receive));
        EXPECT_TRUE(receive.holds(3000, seed));
    }
}

TEST(Bursts, AreReadByTheirReceiverUnlessOneOfItsOwnHasLatelyCrossedThem) {
    const ProcessorAs chosen(Processor::Make::amd);
    constexpr int burst = 4;
    constexpr std::size_t size = 48 * kib;
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    world.flush(1, 0);
    // Both ranks post their receives only when all has been sent.
    const auto reads_when_sent_by = [&](int senders) {
        const auto& reads = world[1].rank.counters.shm[TransferPath::direct].count;
        const std::uint64_t before = reads;
        std::deque<const Post*> posts;
        for (int i = 0; i < senders * burst; ++i) {
            posts.push_back(&world[i / burst].send(1 - i / burst, i, size, i));
        }
        for (int i = 0; i < senders * burst; ++i) {
            posts.push_back(&world[1 - i / burst].receive({i / burst, i}, size));
        }
        EXPECT_TRUE(world.run([&] { return std::ranges::all_of(posts, &Post::ended); }));
        for (int i = 0; i < senders * burst; ++i) {
            EXPECT_TRUE(posts.at(senders * burst + i)->holds(size, i));
        }
        return reads - before;
    };
    EXPECT_EQ(reads_when_sent_by(2), burst - 1);
    EXPECT_EQ(reads_when_sent_by(2), 0);
    reads_when_sent_by(1);
    EXPECT_EQ(reads_when_sent_by(1), burst - 1);
}

TEST(Spares, ServeOnlyLengthsThatFillHalfOfThemAndKeepAMebibyteAtMost) {
    World world(1, settings_for("shm"));
    matching::Endpoint* self = world[0].send(0, 0, 8, 1, {.synchronous = true}).endpoint;
    ASSERT_TRUE(world.finish(world[0].receive({0, 0}, 8)));
    matching::Spares spares;
    const auto kept_of = [&](int messages, std::size_t length) {
        for (int i = 0; i < messages; ++i) {
            spares.keep(matching::Message::make(*self, tag::eager, {}, length, length));
        }
        EXPECT_EQ(spares.take(length + 1), nullptr);
        EXPECT_EQ(spares.take(length / 2 - 1), nullptr);
        int kept = 0;
        while (spares.take(length / 2)) {
            ++kept;
        }
        return kept;
    };
    EXPECT_EQ(kept_of(160, 100), 16);
    EXPECT_EQ(kept_of(30, 300 * kib), 3);
    EXPECT_EQ(kept_of(1, 1026 * kib), 0);
}

TEST(ShortReceives, NeedNoRequestUnlessAnotherReceiveOrMessageComesFirst) {
    World world(2, settings_for("shm"));
    const auto receive = [&](int tag, std::size_t size = 8) -> Post& {
        return world[1].receive({0, tag}, size, {.blocking = true});
    };
    world.flush(0, 1);
    world[1].probe({0, 7});
    world[0].send(1, 7, 8, 1);
    const Post& at_once = receive(7);
    EXPECT_TRUE(at_once.holds(8, 1));
    EXPECT_EQ(at_once.endpoint, nullptr) << "it has never been started";

    const Post& earlier = world[1].receive({matching::any_source, 7}, 8);
    world[0].send(1, 7, 8, 2);
    world[0].send(1, 7, 8, 3);
    EXPECT_TRUE(receive(7).holds(8, 3));
    EXPECT_TRUE(earlier.holds(8, 2));

    world[0].send(1, 7, 8, 4);
    world[0].send(1, 7, 8, 5, {.communicator = 1});
    world[0].send(1, 8, 8, 6);
    world[0].send(1, 7, 8, 7);
    EXPECT_TRUE(receive(8).holds(8, 6));
    EXPECT_TRUE(receive(7).holds(8, 4));
    EXPECT_EQ(receive(7, 4).outcome, Outcome::truncated);
}

TEST(SharedCores, AMessageOfMiddleSizeIsPushedAndALongerOneIsRead) {
    const ProcessorAs chosen(Processor::Make::amd);
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    world.flush(1, 0);
    for (const std::size_t size : {128 * kib, 256 * kib}) {
        const Post& receive = world[1].receive({0, 7}, size);
        world[0].rank.transport.services().is_core_wanted = true;
        world[0].send(1, 7, size, 1, {.blocking = true});
        ASSERT_TRUE(world.finish(receive));
        EXPECT_TRUE(receive.holds(size, 1));
        EXPECT_EQ(world[1].rank.counters.shm[TransferPath::direct].count, size / (256 * kib));
    }
}

TEST(SharedCores, ALongerMessageOfACollectivesIsPushedIfItIsTheOnlyOne) {
    const ProcessorAs chosen(Processor::Make::amd);
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    world.flush(1, 0);
    Post& send = world[0].prepare({1, 7}, 256 * kib, {});
    send.fill(1);
    for (const bool is_only : {false, true}) {
        world[0].rank.transport.services().is_core_wanted = true;
        EXPECT_EQ(
            world[0].matcher.send_now(*send.context, 1, 7, send.payload,
                                      {.may_end_unmatched = true, .has_one_destination = is_only}),
            is_only);
    }
    const Post& receive = world[1].receive({0, 7}, 256 * kib);
    ASSERT_TRUE(world.finish(receive));
    EXPECT_TRUE(receive.holds(256 * kib, 1));
}

TEST(SharedData, ReachesEachReaderWholeEvenIfItsLastPieceIsAFewBytes) {
    World world(3, settings_for("shm"));
    for (const int reader : {1, 2}) {
        world.flush(0, reader);
        world.flush(reader, 0);
    }
    const std::size_t piece =
        world[0].rank.meet(world[1].rank).piece_size(sizeof(matching::Pushed), mib);
    for (const std::size_t last : {1, 56, 57}) {
        const std::size_t size = 5 * piece + last;
        Post& send = world[0].prepare({1, 7}, size, {});
        send.fill(last);
        std::vector readers{1, 2};
        {
            const std::scoped_lock guard(world[0].rank.transport.lock());
            world[0].matcher.share(*send.context, readers, 7, send.payload);
        }
        ASSERT_TRUE(readers.empty());
        for (const int reader : {1, 2}) {
            const Post& receive = world[reader].receive({0, 7}, size);
            ASSERT_TRUE(world.finish(receive));
            EXPECT_TRUE(receive.holds(size, last));
        }
    }
}

TEST(OwnMessages, GoStraightToTheirReceivesButOvertakeNone) {
    World world(1, settings_for("self"));
    world.flush(0, 0);
    const Post& posted = world[0].receive({0, 1}, 100 * kib, {.packed = true});
    EXPECT_TRUE(world[0].send(0, 1, 100 * kib, 1).ended);
    EXPECT_TRUE(posted.holds(100 * kib, 1));

    const Post& first = world[0].receive({0, 2}, kib);
    const Post& second = world[0].receive({0, 2}, kib);
    world[0].send(0, 2, 8, 2);
    world[0].send(0, 2, kib, 3);
    ASSERT_TRUE(world.finish(second));
    EXPECT_TRUE(first.holds(8, 2));
    EXPECT_TRUE(second.holds(kib, 3));
}

}  // namespace
}  // namespace vrdma::test
