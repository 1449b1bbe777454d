// Peers that are outside MPI must not hold up a rank's traffic with the others.
#include <list>

#include "bench/cuda.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class BusyPeers : public EveryLane {
  protected:
    /// Returns a peer of `owner` that has talked to it.
    Rank& add_peer() {
        Rank& peer = peers.emplace_back(2 + peers.size(), settings);
        peer.send(peer.meet(*owner), 1, 0);
        owner->send(owner->meet(peer), 1, 0);
        EXPECT_TRUE(run({&*owner, &peer}, [&] {
            return !peer.inbox.empty() && owner->inbox.size() == peers.size();
        }));
        peer.inbox.clear();
        return peer;
    }
    const Operation& get(Rank& peer, Buffer& from, Buffer& to) {
        Peer& source = peer.meet(*owner);
        return peer.start(Direction::read, source, peer.expose(source, to, Access::local_write),
                          owner->expose(owner->meet(peer), from, Access::remote_read));
    }

    std::optional<Rank> owner;
    std::list<Rank> peers;
};

TEST_P(BusyPeers, ThatHoldEveryBounceBufferDoNotStopAStagedTransfer) {
    bench::cuda::select_gpu(0);
    settings.chunk_size = 64 * kib;
    settings.depth = 1;
    settings.receive_buffers = 8;
    owner.emplace(1, settings);
    Buffer from(Place::device, 200 * kib);
    Buffer never(Place::host, from.size());
    from.fill(0, from.size(), 1);
    for (std::size_t held = 1; held <= settings.bounce_slots(); ++held) {
        get(add_peer(), from, never);
        ASSERT_TRUE(
            run({&*owner}, [&] { return owner->counters.bounce_bytes == held * 64 * kib; }));
    }
    Rank& waiting = add_peer();
    for (const Place place : {Place::host, Place::device}) {
        Buffer to(place, from.size());
        const Operation& copy = get(waiting, from, to);
        ASSERT_TRUE(run({&*owner, &waiting}, [&] { return copy.reported.load(); }));
        EXPECT_EQ(to.check(0, to.size(), 1), std::nullopt);
    }
}

TEST_P(BusyPeers, ThatHoldEverySendBufferDoNotStopMessages) {
    settings.receive_buffers = 8;
    owner.emplace(1, settings);
    for (int busy = 0; busy < 5; ++busy) {
        Peer& peer = owner->meet(add_peer());
        for (int i = 0; i < 130; ++i) {
            owner->send(peer, 16 * kib, 0);
            owner->transport.progress();
        }
    }
    Rank& waiting = add_peer();
    for (int i = 0; i < 3; ++i) {
        owner->send(owner->meet(waiting), 16 * kib, i);
    }
    ASSERT_TRUE(run({&*owner, &waiting}, [&] { return waiting.inbox.size() == 3; }));
    EXPECT_TRUE(is_message(waiting.inbox[2], 16 * kib, 2));
}

INSTANTIATE_TEST_SUITE_P(Every, BusyPeers, testing::Values("shm", "verbs"), lane_name);

}  // namespace
}  // namespace vrdma::test
