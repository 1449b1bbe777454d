// What every lane promises, for messages and host memory.
#include <sys/mman.h>

#include <thread>

#include "rma/messages.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

using Lane = EveryLane;
INSTANTIATE_TEST_SUITE_P(Every, Lane, every_lane, lane_name);

TEST_P(Lane, DeliversMessagesOfEverySizeWholeAndInOrder) {
    Pair pair(settings);
    std::vector<std::size_t> sizes{0, 1, settings.max_message - 1, settings.max_message};
    // A cache line, the inline limit and two pools' buffers, each less a header.
    for (const std::size_t edge : {56, 212, 224, 4192}) {
        sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
    }
    for (std::size_t i = 0; i < sizes.size(); ++i) {
        pair.a.send(pair.a_to_b, sizes[i], i);
    }
    ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == sizes.size(); }));
    for (std::size_t i = 0; i < sizes.size(); ++i) {
        EXPECT_TRUE(is_message(pair.b.inbox[i], sizes[i], i));
    }
}

TEST_P(Lane, KeepsABacklogForASlowReceiverAndLosesNothing) {
    settings.receive_buffers = 4;
    settings.shm_ring_size = 4 * kib;
    Pair pair(settings);
    auto random = seeded_random();
    std::vector<std::size_t> sizes(1500);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
        sizes[i] = random() % (i % 16 == 0 ? settings.max_message : 300);
        pair.a.send(pair.a_to_b, sizes[i], i);
        if (pair.other) {
            pair.a.transport.progress();
        }
    }
    EXPECT_GT(pair.a.unsent, sizes.size() / 2);
    ASSERT_TRUE(
        pair.run([&] { return pair.b.inbox.size() == sizes.size() && pair.a.unsent == 0; }));
    for (std::size_t i = 0; i < sizes.size(); ++i) {
        ASSERT_TRUE(is_message(pair.b.inbox[i], sizes[i], i));
    }
}

TEST_P(Lane, KeepsAMessageIntactWhileItsCallbackReenters) {
    settings.shm_ring_size = 4 * kib;
    Pair pair(settings);
    constexpr std::size_t count = 200;
    std::size_t arrived = 0;
    pair.b.on_receive = [&](Peer&, Bytes message) {
        const std::size_t mine = arrived++;
        for (int i = 0; mine % 20 == 0 && i < 50; ++i) {
            pair.a.transport.progress();
            pair.b.transport.progress();
        }
        EXPECT_TRUE(is_message(message, 1000, mine));
    };
    for (std::size_t i = 0; i < count; ++i) {
        pair.a.send(pair.a_to_b, 1000, i);
    }
    EXPECT_TRUE(pair.run([&] { return arrived == count; }));
}

TEST_P(Lane, AnswersAPeerThatItWasNeverToldOf) {
    Pair pair(settings);
    Rank stranger(3, settings);
    Rank& asker = pair.other ? stranger : pair.a;
    pair.a.on_receive = [&](Peer& from, Bytes) {
        EXPECT_EQ(from.id, asker.id);
        pair.a.on_receive = nullptr;
        pair.a.send(from, 10, 7);
    };
    asker.send(asker.meet(pair.a), 10, 6);
    ASSERT_TRUE(run({&pair.a, &asker}, [&] { return !asker.inbox.empty(); }));
    EXPECT_TRUE(is_message(asker.inbox[0], 10, 7));
}

TEST_P(Lane, GetsAndPutsHostMemoryPinnedOrNot) {
    Pair pair(settings);
    std::uint64_t seed = 0;
    for (const unsigned unpinnable : {0U, 1U, 2U, 3U}) {
        pair.a.can_pin = (unpinnable & 1U) == 0;
        pair.b.can_pin = (unpinnable & 2U) == 0;
        for (const Direction direction : {Direction::read, Direction::write}) {
            for (const std::size_t size : {0UL, 1UL, 4097UL, settings.chunk_size + 1}) {
                Buffer from(Place::host, size);
                Buffer to(Place::host, size);
                from.fill(0, size, ++seed);
                ASSERT_EQ(pair.move(direction, from, to), Result::done);
                EXPECT_EQ(to.check(0, size, seed), std::nullopt) << unpinnable << ' ' << size;
            }
        }
    }
}

TEST_P(Lane, ReadsReadOnlyMemoryInOneCopyWhereItCan) {
    Pair pair(settings);
    Buffer from(Place::host, mib);
    Buffer to(Place::host, mib);
    from.fill(0, mib, 1);
    ASSERT_EQ(mprotect(from.data(), mib, PROT_READ), 0);
    ASSERT_EQ(pair.move(Direction::read, from, to), Result::done);
    EXPECT_EQ(to.check(0, mib, 1), std::nullopt);
    LaneCounters& counted = pair.b_to_a.lane.counters;
    const bool staged = std::string_view(GetParam()) == "shm_without_cma";
    EXPECT_EQ(counted[TransferPath::direct].bytes, staged ? 0 : mib);
    EXPECT_EQ(counted[TransferPath::staged].bytes, staged ? mib : 0);
}

TEST_P(Lane, RefusesAPutIntoASendBuffer) {
    Pair pair(settings);
    Buffer victim(Place::host, 100);
    Buffer from(Place::host, 100);
    victim.fill(0, 100, 1);
    const Transfer& put = pair.b.start(Direction::write, pair.b_to_a,
                                       pair.b.expose(pair.b_to_a, from, Access::local_read),
                                       pair.a.expose(pair.a_to_b, victim, Access::remote_read));
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(put.result, Result::failed);
    EXPECT_TRUE(pair.b.failed_with("refused"));
    EXPECT_EQ(victim.check(0, 100, 1), std::nullopt);
}

TEST_P(Lane, DropsAPeerWhoseProtocolMessagesMakeNoSense) {
    const rma::ChunkReady unasked{{1, 0}, 1, 8, 0, {}};
    const rma::ChunkDone unlent{64};
    for (const auto& [tag, message] :
         {std::pair(tag::chunk_ready, encode(unasked)), std::pair(tag::chunk_done, encode(unlent)),
          std::pair(tag::cts, encode(unlent)), std::pair(tag::chunk, encode(unasked))}) {
        Pair pair(settings);
        const auto fill = [bytes = message](std::byte* room) { std::ranges::copy(bytes, room); };
        ASSERT_TRUE(pair.run([&, its_tag = tag, size = message.size()] {
            return BtlFace(pair.a.transport).send_now(pair.a_to_b, its_tag, size, fill);
        }));
        ASSERT_TRUE(pair.run([&] { return !pair.b.failures.empty(); }));
        EXPECT_TRUE(pair.b.failed_with("bad-message"));
        EXPECT_EQ(pair.b.failures[0].second, &pair.b_to_a);
    }
}

using Peers = EveryLane;
INSTANTIATE_TEST_SUITE_P(Two, Peers, testing::Values("shm", "verbs"), lane_name);

TEST_P(Peers, GetWhatWasDrainedBeforeTheSenderEnded) {
    Rank receiver(1, settings);
    {
        Rank sender(2, settings);
        Peer& peer = sender.meet(receiver);
        for (std::size_t i = 0; i < 12; ++i) {
            sender.send(peer, 500, i);
        }
        sender.transport.flush(peer);
        EXPECT_TRUE(sender.failures.empty());
    }
    ASSERT_TRUE(run({&receiver}, [&] { return receiver.inbox.size() == 12; }));
    EXPECT_TRUE(is_message(receiver.inbox[11], 500, 11));
    EXPECT_TRUE(receiver.failures.empty());
}

TEST_P(Peers, ThatEndRightAfterABarrierNeverLeaveEachOtherWaiting) {
    for (int round = 0; round < 20; ++round) {
        std::array<std::optional<Rank>, 2> ranks;
        const std::array peers{&ranks[0].emplace(1, settings).meet(ranks[1].emplace(2, settings)),
                               &ranks[1]->meet(*ranks[0])};
        const auto take_part = [&](std::size_t me) {
            Rank& rank = *ranks[me];
            rank.send(*peers[me], 0, 0);
            EXPECT_TRUE(run({&rank}, [&] { return rank.unsent == 0 && !rank.inbox.empty(); }));
            rank.transport.flush(*peers[me]);
            EXPECT_TRUE(rank.failures.empty());
            ranks[me].reset();
        };
        const std::jthread other(take_part, 1);
        take_part(0);
    }
}

TEST_P(Peers, ThatHaveEndedGiveAnErrorAndNoHang) {
    Rank survivor(1, settings);
    std::optional<Rank> leaver(std::in_place, 2, settings);
    Peer& peer = survivor.meet(*leaver);
    survivor.send(peer, 1, 0);
    ASSERT_TRUE(run({&survivor, &*leaver}, [&] { return !leaver->inbox.empty(); }));
    leaver->can_pin = false;
    Buffer buffer(Place::host, mib);
    Memory theirs = leaver->expose(leaver->meet(survivor), buffer, Access::remote_read);
    theirs.handle.on_device = 1;  // so that it must be asked for
    leaver.reset();

    const Transfer& get = survivor.start(
        Direction::read, peer, survivor.expose(peer, buffer, Access::local_write), theirs);
    for (std::size_t i = 0; i < 200; ++i) {
        survivor.send(peer, settings.max_message, i);
    }
    ASSERT_TRUE(run({&survivor}, [&] { return survivor.unsent + survivor.unfinished == 0; }));
    EXPECT_EQ(get.result, Result::failed);
    EXPECT_GT(survivor.undelivered, 0U);
    ASSERT_EQ(survivor.failures.size(), 1U);
    EXPECT_EQ(survivor.failures[0].second, &peer);
}

}  // namespace
}  // namespace vrdma::test
