// Waits that sleep. With no safety timeout, a wake-up that is lost leaves a test hanging.
#include <sched.h>
#include <sys/resource.h>

#include <thread>

#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using std::chrono::microseconds;

class Sleepers : public EveryLane {
  protected:
    Sleepers() { settings.safety_timeout.reset(); }
};
INSTANTIATE_TEST_SUITE_P(Every, Sleepers, testing::Values("self", "shm", "verbs", "tcp"),
                         lane_name);

long sleeps_so_far() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/// Two threads on each side play ping-pong. Each answer is late by about the time after which its
/// receiver goes to sleep.
TEST_P(Sleepers, AreWokenWheneverTheirMessageComes) {
    constexpr int rounds = 150;
    const bool is_alone = std::string_view(GetParam()) == "self";
    World world(is_alone ? 1 : 2, settings);
    const int last = is_alone ? 0 : 1;
    world.flush(0, last);
    world.flush(last, 0);
    std::atomic<long> sleeps = 0;
    const auto play = [&](int side, int pair, std::mt19937_64 random) {
        World::Member& me = world[side * last];
        const int peer = (1 - side) * last;
        for (int turn = 0; turn < 2 * rounds; ++turn) {
            const std::size_t size = turn % 10 < 8 ? 8 : 100 * kib;
            if (turn % 2 == side) {
                // Now and then a long pause has the receiver expect another, and sleep early.
                const auto delay = microseconds(turn % 50 < 2 ? 15'000 : random() % 200);
                for (const auto end = Clock::now() + delay; Clock::now() < end;) {
                    std::this_thread::yield();
                }
                me.wait(me.send(peer, 2 * pair + side, size, turn, {.blocking = true}));
                continue;
            }
            const Post& receive = me.receive({peer, 2 * pair + 1 - side}, size, {.blocking = true});
            const long before = sleeps_so_far();
            me.wait(receive);
            sleeps += sleeps_so_far() - before;
            EXPECT_TRUE(receive.holds(size, turn));
        }
    };
    auto seeds = seeded_random();
    for (const int pairs : {1, 2}) {
        std::deque<std::jthread> players;
        for (int player = 0; player < 2 * pairs; ++player) {
            players.emplace_back(play, player % 2, player / 2, std::mt19937_64(seeds()));
        }
    }
    EXPECT_GT(sleeps, 10);
}

TEST_P(Sleepers, AreWokenByAnotherThreadThatCancelsTheirReceive) {
    World world(1, settings);
    Post& receive = world[0].receive({matching::any_source, 0}, 8);
    const std::jthread other([&] {
        std::this_thread::sleep_for(Millis(30));
        world[0].matcher.cancel(receive);
    });
    world[0].wait(receive);
    EXPECT_EQ(receive.outcome, Outcome::cancelled);
}

/// Runs `wait(member)` beside another thread on one core, until the rank has noticed that thread.
void share_core(const std::function<void(World::Member&)>& wait) {
    std::jthread([&] {
        cpu_set_t core{};
        CPU_SET(sched_getcpu(), &core);  // NOLINT: the C library's macro
        ASSERT_EQ(sched_setaffinity(0, sizeof core, &core), 0);
        World world(1, settings_for("self"));
        Transport& transport = world[0].rank.transport;
        const std::atomic<bool>& is_wanted = transport.services().is_core_wanted;
        {
            const std::jthread rival([](const std::stop_token& stop) {
                while (!stop.stop_requested()) {
                    std::this_thread::yield();
                }
            });
            for (const auto end = Clock::now() + std::chrono::seconds(20);
                 !is_wanted && Clock::now() < end;) {
                wait(world[0]);
            }
        }
        ASSERT_TRUE(is_wanted);
        std::this_thread::sleep_for(Millis(30));
        transport.tick_now();
        EXPECT_FALSE(is_wanted);
    }).join();
}

/// Waits for so many rounds. A message of the rank's own comes in the one that is `busy`.
void wait_rounds(Rank& rank, int rounds, int busy) {
    Peer& self = rank.meet(rank);
    const std::scoped_lock guard(rank.transport.lock());
    int round = 0;
    rank.transport.wait(Awaited::others, [&] {
        if (++round == busy) {
            rank.send(self, 8, 0);
        }
        return round > rounds;
    });
}

/// While it counts as wanted, a rank gives its peers no share of its long copies.
TEST(SharedCore, IsNoticedInAWaitAndForgottenByARankThatStaysBusy) {
    share_core([](World::Member& member) { wait_rounds(member.rank, 100, 0); });
}

TEST(SharedCore, IsNoticedIfOnlyOpenMpiGivesWay) {
    share_core([](World::Member& member) {
        member.rank.on_progress_others = std::this_thread::yield;
        wait_rounds(member.rank, 2, 1);
    });
}

TEST(SharedCore, IsNotGivenAwayByOpenMpiInTheRoundThatEndsAWait) {
    World world(1, settings_for("self"));
    int calls = 0;
    world[0].rank.on_progress_others = [&] { ++calls; };
    wait_rounds(world[0].rank, 2, 2);
    EXPECT_EQ(calls, 0);
    wait_rounds(world[0].rank, 2, 0);
    EXPECT_EQ(calls, 1);
}

TEST(Attention, IsShownOnlyWhileARankWithAWindowPolls) {
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    Peer& peer = world[0].rank.meet(world[1].rank);
    Transport& transport = world[1].rank.transport;
    const std::scoped_lock guard(transport.lock());
    for (const int windows : {0, 1}) {
        ProtocolFace(transport).count_windows(windows);
        int rounds = 0;
        bool was_shown = false;
        transport.wait(Awaited::transport, [&] {
            was_shown = was_shown || peer.lane.is_attentive(peer);
            return ++rounds > 1;
        });
        EXPECT_EQ(was_shown, windows > 0);
        EXPECT_FALSE(peer.lane.is_attentive(peer));
    }
}

}  // namespace
}  // namespace vrdma::test
