// Messages to peers that have no connection, and the change to one.
#include <thread>

#include "doubles/verbs_spy.hpp"
#include "fabric/cluster.hpp"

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
    EXPECT_GT(pair.a.counters.connections, 0U);
    EXPECT_LT(pair.a.counters.datagrams, 250U);
}

TEST_F(Datagrams, TheLongestIsSetByTheSmallerMtuAndALongerMessageConnects) {
    Nic small = rail(0, 2);
    small.port.active_mtu = IBV_MTU_1024;
    Pair& pair = start({rail(0, 1)}, {small});
    exchange(pair, 1, 832);
    EXPECT_EQ(verbs_counts().queue_pairs, 0U);
    exchange(pair, 1, 833);
    EXPECT_EQ(pair.a.counters.datagrams, 1U);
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
    exchange(pair, 1, 4000);  // which needs the control port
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
