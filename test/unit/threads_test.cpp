// Several threads in one transport. These are the ones to run under ThreadSanitizer.
#include <thread>

#include "bench/cuda.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using Threads = EveryLane;
INSTANTIATE_TEST_SUITE_P(Every, Threads, every_lane, lane_name);

constexpr std::size_t threads = 4;
constexpr std::size_t rounds = 25;
constexpr std::size_t burst = 10;

/// One thread's work. The size of a message is its seed.
void work(Rank& me, Peer& to_other, Rank& other, Peer& to_me, Peer& to_owner,
          const Memory& counter) {
    bench::cuda::select_gpu(0);
    for (std::size_t round = 0; round < rounds; ++round) {
        for (std::size_t size = round; size < round + burst * 999; size += 999) {
            me.send(to_other, size, size);
        }
        Buffer from(round % 3 == 0 ? Place::device : Place::host, 100 * kib);
        Buffer to(round % 4 == 0 ? Place::device : Place::host, from.size());
        from.fill(0, from.size(), round);
        const bool get = round % 2 == 0;
        Memory& theirs = other.expose(to_me, get ? from : to, Access::all);
        Memory& mine = me.expose(to_other, get ? to : from, Access::all);
        const Operation& copy =
            me.start(get ? Direction::read : Direction::write, to_other, mine, theirs);
        const Operation& addition = me.start(Atomic{1, 1, 0}, to_owner, counter);
        ASSERT_TRUE(run({&me, &other}, [&] { return copy.reported && addition.reported; }));
        // First, as ThreadSanitizer sees the ranks' locks but not a ring that each maps for itself.
        BtlFace(other.transport).deregister_memory(theirs);
        BtlFace(me.transport).deregister_memory(mine);
        EXPECT_EQ(to.check(0, to.size(), round), std::nullopt);
    }
}

TEST_P(Threads, SendCopyAndCountAtOnceAndLoseNothing) {
    settings.shm_ring_size = 32 * kib;
    settings.chunk_size = 32 * kib;
    Pair pair(settings);
    std::atomic<std::size_t> arrived = 0;
    pair.a.on_receive = pair.b.on_receive = [&](Peer&, Bytes message) {
        EXPECT_TRUE(is_message(message, message.size(), message.size()));
        ++arrived;
    };
    Buffer word(Place::host, 8);
    const Memory& counter = pair.a.expose(pair.a_to_b, word, Access::all);
    {
        std::vector<std::jthread> workers;
        for (std::size_t i = 0; i < threads / 2; ++i) {
            workers.emplace_back([&] {
                work(pair.a, pair.a_to_b, pair.b, pair.b_to_a, pair.a.meet(pair.a), counter);
            });
            workers.emplace_back(
                [&] { work(pair.b, pair.b_to_a, pair.a, pair.a_to_b, pair.b_to_a, counter); });
        }
    }
    EXPECT_TRUE(pair.run([&] { return arrived == threads * rounds * burst; }));
    EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), threads * rounds);
}

bool has_bias(Lock& lock) {
    return static_cast<bool>(Lock::Biased(lock));
}

TEST(LockThreads, TheBiasGoesToTheOneThreadThatUsesItAndNeverToAGuest) {
    ASSERT_TRUE(Lock::can_be_biased());
    Lock lock;
    const auto use = [&lock](int times) {
        for (int i = 0; i < times; ++i) {
            const std::scoped_lock guard(lock);
        }
    };
    use(1);
    EXPECT_TRUE(has_bias(lock));
    const std::uint64_t uses = lock.uses();
    std::jthread([&] {
        for (int i = 0; i < 100; ++i) {
            ASSERT_TRUE(lock.try_lock_as_guest());
            lock.unlock();
        }
        EXPECT_FALSE(has_bias(lock));
    }).join();
    EXPECT_EQ(lock.uses(), uses);
    use(1);
    EXPECT_TRUE(has_bias(lock));
    std::jthread([&] {
        use(100);
        EXPECT_TRUE(has_bias(lock));
    }).join();
    EXPECT_FALSE(has_bias(lock));
}

TEST(LockThreads, NoTwoAreInsideAtOnceWhileTheBiasComesAndGoes) {
    for (int round = 0; round < 50; ++round) {
        Lock lock;
        volatile unsigned count = 0;
        std::atomic<unsigned> expected = 0;
        std::vector<std::jthread> running;
        for (unsigned thread = 0; thread < 3; ++thread) {
            running.emplace_back([&, is_guest = thread == 0] {
                unsigned mine = 0;
                for (int i = 0; i < 3000; ++i) {
                    if (is_guest ? lock.try_lock_as_guest() : (lock.lock(), true)) {
                        const std::scoped_lock held(std::adopt_lock, lock);
                        const std::scoped_lock again(lock);
                        count = count + 1;
                        ++mine;
                    }
                }
                expected += mine;
            });
        }
        running.clear();
        ASSERT_EQ(+count, expected);
    }
}

using MatchingThreads = EveryLane;
INSTANTIATE_TEST_SUITE_P(Every, MatchingThreads, lanes_between_ranks, lane_name);

TEST_P(MatchingThreads, EachGetsItsOwnMessagesInOrder) {
    settings.shm_ring_size = 32 * kib;
    settings.unmatched_limit = 32 * kib;
    // ThreadSanitizer cannot see that a message orders one rank's copy after the other's writes.
    settings.gets = false;
    World world(2, settings);
    world[0].threaded = world[1].threaded = true;
    std::vector<std::jthread> running;
    running.reserve(threads);
    for (int thread = 0; thread < static_cast<int>(threads); ++thread) {
        running.emplace_back([&world, me = thread % 2, tag = thread / 2] {
            const Style style{.communicator = 2UL * tag, .synchronous = me == 0};
            for (std::size_t round = 0; round < 2 * rounds; ++round) {
                const std::size_t size = 40 * kib >> round % 16;
                const Post& send = world[me].send(1 - me, tag, size, round, style);
                const Post& receive = world[me].receive({1 - me, tag}, size, style);
                ASSERT_TRUE(world.run([&] { return send.ended && receive.ended; }));
                ASSERT_TRUE(receive.holds(size, round));
            }
        });
    }
}

}  // namespace
}  // namespace vrdma::test
