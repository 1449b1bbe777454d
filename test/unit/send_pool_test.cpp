// Longer messages within a node, which go through their sender's pool, and the rings that a rank
// leaves alone.
#include <list>

#include "unit/world.hpp"

namespace vrdma::test {
namespace {

/// As on a full node.
Settings with_small_rings() {
    Settings settings = settings_for("shm");
    settings.shm_ring_size = 8 * kib;
    return settings;
}

class EitherProcessor : public testing::TestWithParam<bool> {
    const ProcessorAs chosen_{GetParam()};
};
INSTANTIATE_TEST_SUITE_P(Shm, EitherProcessor, testing::Bool());

TEST_P(EitherProcessor, CarriesAnyMixOfSizesToSeveralPeersInOrder) {
    constexpr int peers = 3;
    auto random = seeded_random();
    World world(peers + 1, with_small_rings());
    for (int burst = 0; burst < 12; ++burst) {
        std::vector<std::pair<int, std::size_t>> sent;
        for (int i = 0; i < 30; ++i) {
            const auto [to, size] =
                sent.emplace_back(1 + random() % peers, random() % (2U << random() % 20));
            world[0].send(to, 0, size, i, {.packed = size % 7 == 0, .blocking = i % 2 == 0});
        }
        for (std::size_t i = 0; i < sent.size(); ++i) {
            const auto [to, size] = sent[i];
            const Post& receive = world[to].receive({0, 0}, size, {.blocking = i % 3 == 0});
            ASSERT_TRUE(world.finish(receive));
            ASSERT_TRUE(receive.holds(size, i));
        }
    }
}

TEST(SendPool, PeersThatStopLeaveRoomForTheOthers) {
    Rank sender(1, with_small_rings());
    std::list<Rank> others;
    for (PeerId id = 2; id <= 4; ++id) {
        Rank& other = others.emplace_back(id, with_small_rings());
        Peer& peer = sender.meet(other);
        sender.send(peer, 8, 0);
        ASSERT_TRUE(run({&sender, &other}, [&] { return !other.inbox.empty(); }));
        EXPECT_TRUE(peer.lane.has_room_for(peer, 4, 16 * kib)) << id;
        for (int i = 1; i < 1000; ++i) {  // eight times what the pool holds
            sender.send(peer, 16 * kib, i);
        }
        EXPECT_FALSE(peer.backlog.empty());
    }
    others.reverse();
    for (Rank& other : others) {
        ASSERT_TRUE(run({&sender, &other}, [&] { return other.inbox.size() == 1000; }));
        for (int i = 1; i < 1000; ++i) {
            ASSERT_TRUE(is_message(other.inbox[i], 16 * kib, i));
        }
    }
}

TEST(SendPool, APushedMessageGivesItsCreditBack) {
    World world(2, with_small_rings());
    world.flush(0, 1);
    for (std::size_t sent = 0; sent < 40 * mib; sent += 8 * kib) {
        ASSERT_TRUE(world[0].send(1, 5, 8 * kib, 1).ended) << sent;
        ASSERT_TRUE(world[1].receive({0, 5}, 8 * kib, {.blocking = true}).ended);
        world[0].rank.transport.progress();
        world[0].posts.clear();
        world[1].posts.clear();
    }
}

TEST(SendPool, AReceiveMayBePostedBetweenTwoPieces) {
    World world(2, with_small_rings());
    world.flush(0, 1);
    Peer& peer = world[0].rank.meet(world[1].rank);
    Buffer data(Place::host, 8 * kib);
    data.fill(0, data.size(), 1);
    const matching::Pushed head{{world[0].contexts[0]->id, 0, 5}, 0, data.size()};
    ASSERT_TRUE(Outbox::write(peer, tag::pushed, encode(head), {data.data(), 4 * kib}));
    world[1].rank.transport.progress();
    const Post& receive = world[1].receive({0, 5}, data.size());
    EXPECT_FALSE(receive.ended);
    ASSERT_TRUE(Outbox::write(peer, tag::piece, {}, {data.data() + 4 * kib, 4 * kib}));
    ASSERT_TRUE(world.finish(receive));
    EXPECT_TRUE(receive.holds(data.size(), 1));
}

TEST(SendPool, RowsAreRightWhenTheyBypassTheCaches) {
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    auto& peer = static_cast<shm::LocalPeer&>(world[0].rank.meet(world[1].rank));
    for (const std::size_t packed : {1000UL, 4 * kib, 17 * kib - 30, 100 * kib}) {
        for (int sample = 0; sample < 3; ++sample) {
            peer.out->end.gauge().note(std::chrono::microseconds(1));
        }
        const Post& receive = world[1].receive({0, 5}, packed);
        ASSERT_TRUE(peer.out->end.gauge().is_far());
        world[0].send(1, 5, packed, packed, {.packed = true});
        ASSERT_TRUE(world.finish(receive));
        EXPECT_TRUE(receive.holds(packed, packed));
    }
}

TEST(PolledRings, AQuietPeerIsLeftAloneUntilItSendsAgain) {
    Rank rank(1, with_small_rings());
    std::list<Rank> others;
    for (PeerId id = 2; id < 40; ++id) {
        others.emplace_back(id, with_small_rings());
    }
    const auto is_polled = [&](Rank& other) {
        return static_cast<shm::LocalPeer&>(rank.meet(other)).is_polled;
    };
    for (std::size_t round = 1; round <= 3; ++round) {
        for (Rank& other : others) {
            other.send(other.meet(rank), 8, 0);
        }
        ASSERT_TRUE(run({&rank}, [&] { return rank.inbox.size() == round * others.size(); }));
        ASSERT_TRUE(run({&rank}, [&] { return std::ranges::count_if(others, is_polled) <= 4; }));
    }
}

}  // namespace
}  // namespace vrdma::test
