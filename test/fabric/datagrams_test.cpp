// Messages to peers that have no connection, and the change to one.
#include <thread>

#include "bench/cuda.hpp"
#include "doubles/clock.hpp"
#include "doubles/verbs_spy.hpp"
#include "fabric/cluster.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

class Datagrams : public Cluster {
  protected:
    /// Sends numbered messages both ways, and checks all that have come so far.
    void exchange(Pair& pair, std::size_t count, std::size_t size = 100) {
        for (std::size_t i = 0; i < count; ++i) {
            pair.a.send(pair.a_to_b, size, sizes_.size());
            pair.b.send(pair.b_to_a, size, sizes_.size());
            sizes_.push_back(size);
        }
        ASSERT_TRUE(pair.run(
            [&] { return std::min(pair.a.inbox.size(), pair.b.inbox.size()) >= sizes_.size(); }));
        for (const Rank* rank : {&pair.a, &pair.b}) {
            ASSERT_EQ(rank->inbox.size(), sizes_.size());
            for (std::size_t i = 0; i < sizes_.size(); ++i) {
                ASSERT_TRUE(is_message(rank->inbox[i], sizes_[i], i));
            }
            EXPECT_TRUE(rank->failures.empty());
        }
    }
    /// Sends a short message from a to b, whose datagram does not arrive.
    void send_and_lose(Pair& pair, std::uint64_t seed) {
        fabric::set_loss(of_b[0], 100);
        pair.a.send(pair.a_to_b, 8, seed);
        fabric::set_loss(of_b[0], 0);
    }

  private:
    std::vector<std::size_t> sizes_;
};

TEST_F(Datagrams, OrderIsKeptThroughLossAndAcrossTheChangeToAConnection) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    fabric::set_loss(of_a[0], 30);
    fabric::set_loss(of_b[0], 30);
    exchange(pair, 6);
    EXPECT_EQ(pair.a.counters.datagrams, 6U);
    exchange(pair, 500);
    EXPECT_GT(pair.a.counters.replays + pair.b.counters.replays, 0U);
    ASSERT_TRUE(pair.run([&] { return pair.a.counters.connections > 0; }));
    const std::uint64_t datagrams = pair.a.counters.datagrams;
    exchange(pair, 10);
    EXPECT_EQ(pair.a.counters.datagrams, datagrams);
}

TEST_F(Datagrams, AReceiptThatIsLostAsThePairConnectsIsMadeGood) {
    for (std::size_t round = 0; round < 30; ++round) {
        Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
        fabric::set_loss(of_a[0], 50);
        for (std::size_t i = 0; i < 300; ++i) {
            pair.a.send(pair.a_to_b, 2000, i);
        }
        ASSERT_TRUE(pair.run([&] {
            return pair.b.inbox.size() == 300 &&
                   pair.a_to_b.lane.state_of(pair.a_to_b).starts_with("all is acknowledged");
        }));
    }
}

TEST_F(Datagrams, MessagesOfEverySizeAreCutToTheSmallerMtuAndOutliveHeavyLoss) {
    settings.connected_peers = 0;
    Nic small = rail(0, 2);
    small.port.active_mtu = IBV_MTU_1024;
    Pair& pair = start({rail(0, 1)}, {small});
    exchange(pair, 1, settings.max_message);
    fabric::set_loss(of_a[0], 20);
    fabric::set_loss(of_b[0], 20);
    for (std::size_t size = 970; size < 1000; ++size) {
        exchange(pair, 1, size);
    }
    exchange(pair, 1, 0);
    exchange(pair, 40, settings.max_message);
    EXPECT_EQ(verbs_counts().queue_pairs, 0U);
    EXPECT_GT(pair.b.counters.replays, 0U);
    EXPECT_EQ(pair.a.counters.duplicates, 0U) << "only what was lost has been sent again";
}

TEST_F(Datagrams, AGapIsMendedWithNoTimeout) {
    settings.connected_peers = 0;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    exchange(pair, 1);
    const StoppedClock clock;
    send_and_lose(pair, 1);
    pair.a.send(pair.a_to_b, 8, 2);
    for (int turn = 0; turn < 3; ++turn) {
        pair.a.transport.progress();
        pair.b.transport.progress();
    }
    ASSERT_EQ(pair.b.inbox.size(), 3U);
    EXPECT_TRUE(is_message(pair.b.inbox[1], 8, 1));
    EXPECT_EQ(pair.a.counters.replays, 1U);
}

TEST_F(Datagrams, WhatHasArrivedIsNotSentAgainAfterManyLostReceipts) {
    settings.connected_peers = 0;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    exchange(pair, 1);
    const StoppedClock clock;
    send_and_lose(pair, 1);
    fabric::set_loss(of_a[0], 100);
    pair.a.send(pair.a_to_b, 8, 2);
    for (int timeout = 0; timeout < 90; ++timeout) {
        fabric::set_loss(of_a[0], timeout < 80 ? 100 : 0);
        skip_time(101ms);
        pair.a.transport.progress();
        pair.b.transport.progress();
    }
    EXPECT_EQ(pair.b.inbox.size(), 3U);
    EXPECT_EQ(pair.a.counters.replays, 1U);
}

TEST_F(Datagrams, APeerIsNotProbedForAMessageThatHasOnlyJustLeft) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    const StoppedClock clock;
    const std::uint64_t before = fabric::traffic(of_b[0]).datagrams;
    pair.a.send(pair.a_to_b, 8, 0);
    for (int tick = 0; tick < 3; ++tick) {
        await_other_threads();
        pair.a.transport.progress();
        pair.a.transport.progress();
        skip_time(5ms);
    }
    await_other_threads();
    EXPECT_EQ(fabric::traffic(of_b[0]).datagrams - before, 1U);
}

TEST_F(Datagrams, APeerThatIsBusyForLongIsSentNoDataTwiceAndHoldsUpNoOther) {
    settings.connected_peers = 0;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    settings.local_ranks = 128;  // for a small window
    settings.job_ranks = 130;
    Rank sender(3, settings);
    for (std::size_t i = 0; i < 20; ++i) {
        sender.send(sender.meet(pair.b), 16 * kib, i);
    }
    sender.send(sender.meet(pair.a), 16 * kib, 0);
    const Millis until = now() + 5s;
    ASSERT_TRUE(run({&sender, &pair.a}, [&] { return now() > until; }));
    EXPECT_EQ(pair.a.inbox.size(), 1U);
    ASSERT_TRUE(run({&sender, &pair.b}, [&] { return pair.b.inbox.size() == 20; }));
    EXPECT_EQ(sender.counters.replays + sender.counters.connections, 0U);
}

TEST_F(Datagrams, GetsPutsAndAtomicOperationsOnHostAndDeviceNeedNoConnection) {
    bench::cuda::select_gpu(0);
    settings.connected_peers = 0;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    fabric::set_loss(of_a[0], 2);
    fabric::set_loss(of_b[0], 2);
    std::uint64_t seed = 0;
    for (const Direction direction : {Direction::read, Direction::write}) {
        for (const int places : {0, 1, 2, 3}) {
            Buffer from(places / 2 == 0 ? Place::host : Place::device, 300 * kib + 1);
            Buffer to(places % 2 == 0 ? Place::host : Place::device, from.size());
            from.fill(0, from.size(), ++seed);
            ASSERT_EQ(pair.move(direction, from, to), Result::done);
            EXPECT_EQ(to.check(0, to.size(), seed), std::nullopt);
        }
    }
    Buffer word(Place::host, 8);
    const Memory& window =
        BtlFace(pair.a.transport).register_memory(nullptr, word.data(), 8, Access::all);
    pair.b.start(Atomic{1, 7, 0}, pair.b_to_a, window);
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), 7U);
    EXPECT_EQ(pair.b.counters.connections, 0U);
}

TEST_F(Datagrams, SixteenRanksInLittleMemoryExchangeDeviceMessagesUnderLoss) {
    bench::cuda::select_gpu(0);
    constexpr int size = 16;
    settings.receive_buffers.reset();
    settings.max_registered = 2 * mib;
    settings.job_ranks = size;
    fabric::set_loss(fabric::add_node({rail(0, 1)})[0], 1);
    World world(size, settings, true);
    for (const std::size_t length : {40 * kib, 10 * kib}) {
        std::vector<const Post*> receives;
        for (int pair = 0; pair < size * size; ++pair) {
            world[pair / size].send(pair % size, 0, length, pair, {.place = Place::device});
            receives.push_back(
                &world[pair % size].receive({pair / size, 0}, length, {.place = Place::device}));
        }
        for (int pair = 0; pair < size * size; ++pair) {
            ASSERT_TRUE(world.finish(*receives[pair]));
            EXPECT_TRUE(receives[pair]->holds(length, pair));
        }
    }
    EXPECT_TRUE(world.run([&] {
        bool have_ended = true;
        for (int rank = 0; rank < size; ++rank) {
            have_ended = have_ended && std::ranges::all_of(world[rank].posts, [](const Post& post) {
                             return post.ended.load();
                         });
        }
        return have_ended;
    }));
    EXPECT_EQ(world[0].rank.counters.idle_closes, 0U);
}

TEST_F(Datagrams, AMessageInPartsOutlivesItsRailThoughTheOtherHasASmallerMtu) {
    settings.connected_peers = 0;
    for (const std::size_t small : {0, 1}) {
        std::vector<Nic> theirs{rail(0, 2), rail(1, 2)};
        theirs[small].port.active_mtu = IBV_MTU_1024;
        Pair& pair = start({rail(0, 1), rail(1, 1)}, theirs);
        pair.a.send(pair.a_to_b, 8, 0);
        ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == 1; }));
        fabric::Device* used = of_b[pair.a.counters.rails[0].sends.count > 0 ? 0 : 1];
        fabric::set_loss(used, 50);
        for (std::size_t i = 1; i < 10; ++i) {
            pair.a.send(pair.a_to_b, 16 * kib, i);
        }
        fabric::set_link(used, Link::silent);
        ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == 10; }));
        for (std::size_t i = 1; i < 10; ++i) {
            EXPECT_TRUE(is_message(pair.b.inbox[i], 16 * kib, i));
        }
        EXPECT_EQ(verbs_counts().queue_pairs, 0U);
    }
}

TEST_F(Datagrams, ASwitchThatDropsLongOnesIsAnErrorAndNoHang) {
    settings.connected_peers = 0;
    settings.peer_timeout = 2s;
    Nic narrow = rail(0, 2);
    narrow.largest_packet = 1500;
    Pair& pair = start({rail(0, 1)}, {narrow});
    pair.a.send(pair.a_to_b, 16 * kib, 0);
    ASSERT_TRUE(pair.run([&] { return !pair.a.failures.empty(); }));
    EXPECT_NE(pair.a.failures[0].first.values.at(1).find("drops packets of full size"),
              std::string::npos);
}

TEST_F(Datagrams, ShortOnesGoInlineAndFewAskForACompletion) {
    settings.connected_peers = 0;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    exchange(pair, 1, 8);
    const fabric::Traffic before = fabric::traffic(of_a[0]);
    for (int i = 0; i < 200; ++i) {
        exchange(pair, 1, 8);
    }
    const fabric::Traffic after = fabric::traffic(of_a[0]);
    EXPECT_GE(after.inline_datagrams - before.inline_datagrams, 200U);
    EXPECT_LE(after.signalled_datagrams - before.signalled_datagrams, 20U);
}

TEST_F(Datagrams, AReceiverThatHasNeverHeardOfTheSenderAnswersIt) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    Rank stranger(3, settings);
    Peer& host = stranger.meet(pair.a);
    pair.a.on_receive = [&](Peer& from, Bytes /*message*/) { pair.a.send(from, 8, 7); };
    stranger.send(host, 8, 1);
    ASSERT_TRUE(run({&pair.a, &stranger}, [&] { return !stranger.inbox.empty(); }));
    EXPECT_TRUE(is_message(stranger.inbox[0], 8, 7));
    EXPECT_EQ(verbs_counts().queue_pairs, 0U);
}

TEST_F(Datagrams, TheyMoveToAnotherRailWhenTheirsFails) {
    for (const Link failure : {Link::silent, Link::down, Link::removed}) {
        Pair& pair = start({rail(0, 1), rail(1, 1)}, {rail(0, 2), rail(1, 2)});
        pair.a.send(pair.a_to_b, 8, 0);
        ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == 1; }));
        const std::size_t used = pair.a.counters.rails[0].sends.count > 0 ? 0 : 1;
        fabric::set_link(of_b[used], failure);
        pair.a.send(pair.a_to_b, 8, 1);
        ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == 2; }));
        EXPECT_TRUE(is_message(pair.b.inbox[1], 8, 1));
        ASSERT_TRUE(idle_for(3s));
        EXPECT_GT(pair.a.counters.rails[1 - used].sends.count, 0U);
        EXPECT_EQ(pair.a.counters.connections, 0U);
        EXPECT_TRUE(pair.a.failures.empty());
    }
}

TEST_F(Datagrams, QueuePairsThatALinkTookWithItComeBack) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    exchange(pair, 1);
    fabric::set_link(of_b[0], Link::down);
    fabric::break_datagram_ports(of_b[0]);
    ASSERT_TRUE(idle_for(50ms));
    fabric::set_link(of_b[0], Link::up);
    exchange(pair, 1);
    EXPECT_EQ(pair.a.counters.datagrams, 2U);
    pair.a.inbox.clear();
    pair.b.inbox.clear();
    pair.connect();  // which needs the control port
}

TEST_F(Datagrams, ALinkThatFlapsLeavesARankInReachOfPeersThatItHasNeverMet) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    fabric::set_link(of_b[0], Link::down);
    ASSERT_TRUE(idle_for(50ms));
    fabric::set_link(of_b[0], Link::up);
    ASSERT_TRUE(idle_for(50ms));
    pair.a.send(pair.a_to_b, 4000, 0);
    EXPECT_TRUE(pair.run([&] { return pair.b.inbox.size() + pair.a.failures.size() > 0; }));
    EXPECT_TRUE(pair.a.failures.empty());
}

TEST_F(Datagrams, ARankThatLeavesHandsItsMessagesToTheDeviceOfAPeerThatIsBusy) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    {
        Rank client(3, settings);
        Peer& server = client.meet(pair.a);
        fabric::set_loss(of_a[0], 100);
        client.send(server, 8, 5);
        ASSERT_TRUE(run({&client}, [&] { return client.counters.datagrams == 1; }));
        fabric::set_loss(of_a[0], 0);
        client.transport.flush(server);
        EXPECT_EQ(client.counters.connections, 1U);
    }
    ASSERT_TRUE(idle_for(100ms));
    ASSERT_EQ(pair.a.inbox.size(), 1U);
    EXPECT_TRUE(is_message(pair.a.inbox[0], 8, 5));
    EXPECT_TRUE(pair.a.failures.empty());
}

TEST_F(Datagrams, AGoodbyeThatIsLostIsSaidAgain) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    std::optional<Rank> client(std::in_place, 3, settings);
    Peer& to_client = pair.a.meet(*client);
    client->send(client->meet(pair.a), 8, 5);
    ASSERT_TRUE(run({&*client, &pair.a}, [&] { return pair.a.inbox.size() == 1; }));
    fabric::set_loss(of_a[0], 100);
    std::thread repair([&] {
        std::this_thread::sleep_for(30ms);
        fabric::set_loss(of_a[0], 0);
    });
    client.reset();
    repair.join();
    ASSERT_TRUE(idle_for(100ms));
    EXPECT_TRUE(to_client.left);
}

}  // namespace
}  // namespace vrdma::test
