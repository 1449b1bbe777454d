// Rails that die, and come back.
#include <list>

#include "bench/cuda.hpp"
#include "doubles/clock.hpp"
#include "doubles/verbs_spy.hpp"
#include "fabric/cluster.hpp"

namespace vrdma::test {
namespace {

/// Numbered messages both ways, and gets and puts of host and device memory, all checked.
class Load {
  public:
    explicit Load(Pair& pair) : pair_(pair) {
        bench::cuda::select_gpu(0);
        for (const std::size_t side : {0, 1}) {
            (side == 0 ? pair.a : pair.b).on_receive = [this, side](Peer&, Bytes message) {
                const std::size_t number = arrived_[side]++;
                EXPECT_TRUE(is_message(message, size_of(number), number));
            };
        }
    }

    void send(std::size_t messages) {
        for (; messages > 0; --messages, ++sent_) {
            pair_.a.send(pair_.a_to_b, size_of(sent_), sent_);
            pair_.b.send(pair_.b_to_a, size_of(sent_), sent_);
        }
    }
    void start() {
        send(300);
        for (const Place place : {Place::host, Place::device}) {
            for (const Direction direction : {Direction::read, Direction::write}) {
                Move& move = moves_.emplace_back(place, ++seeds_);
                const bool get = direction == Direction::read;
                move.theirs = &pair_.a.expose(pair_.a_to_b, get ? move.from : move.to, Access::all);
                move.mine = &pair_.b.expose(pair_.b_to_a, get ? move.to : move.from, Access::all);
                pair_.b.start(direction, pair_.b_to_a, *move.mine, *move.theirs);
            }
        }
    }
    testing::AssertionResult finish() {
        const auto failed = [&] { return !pair_.a.failures.empty() || !pair_.b.failures.empty(); };
        const auto all_there = [&] {
            return pair_.b.unfinished == 0 && arrived_ == std::array{sent_, sent_};
        };
        if (!pair_.run([&] { return all_there() || failed(); }) || failed()) {
            const auto& failures = (pair_.a.failures.empty() ? pair_.b : pair_.a).failures;
            return testing::AssertionFailure()
                   << (failed() ? testing::PrintToString(failures[0].first.values) : "it hangs");
        }
        for (; !moves_.empty(); moves_.pop_front()) {
            const Move& move = moves_.front();
            EXPECT_EQ(move.to.check(0, move.to.size(), move.seed), std::nullopt);
            BtlFace(pair_.a.transport).deregister_memory(*move.theirs);
            BtlFace(pair_.b.transport).deregister_memory(*move.mine);
        }
        return testing::AssertionSuccess();
    }

  private:
    struct Move {
        Move(Place place, std::uint64_t its_seed)
            : from(place, 600 * kib), to(place, 600 * kib), seed(its_seed) {
            from.fill(0, from.size(), seed);
        }
        Buffer from;
        Buffer to;
        std::uint64_t seed;
        Memory* theirs = nullptr;
        Memory* mine = nullptr;
    };
    static std::size_t size_of(std::size_t number) {
        return number % 64 == 0 ? number % 9000 : number % 200;
    }

    Pair& pair_;
    std::size_t sent_ = 0;
    std::array<std::size_t, 2> arrived_{};
    std::uint64_t seeds_ = 0;
    std::list<Move> moves_;
};

class Failover : public Cluster {
  protected:
    static void turn(Pair& pair, std::size_t times) {
        EXPECT_TRUE(pair.run([&] { return times-- == 0; }));
    }
};

TEST_F(Failover, EverythingArrivesOnceHoweverEitherRailDiesAndOneWarningNamesIt) {
    for (const Link death : {Link::silent, Link::mute, Link::down, Link::removed}) {
        for (const int dying : {0, 1}) {
            Pair& pair = start_two_rails();
            Load load(pair);
            load.start();
            fabric::set_link(of_b[dying], death);
            ASSERT_TRUE(load.finish()) << static_cast<int>(death) << " on rail " << dying;
            load.start();
            ASSERT_TRUE(load.finish());
            ASSERT_LE(std::max(pair.a.warnings.size(), pair.b.warnings.size()), 1U);
            const bool by_b = !pair.b.warnings.empty();
            const Notice& warning = (by_b ? pair.b : pair.a).warnings.at(0);
            EXPECT_EQ(warning.values.at(0), route_to(dying, by_b ? 1 : 2));
            EXPECT_EQ(warning.peer, by_b ? pair.a.id : pair.b.id);
        }
    }
}

TEST_F(Failover, ARailThatStaysDownIsWarnedOfThoughItsDeviceGaveAnotherError) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    pair.connect();
    fabric::set_link(of_a[0], Link::silent);
    auto random = seeded_random();
    for (int queue_pair = 0; queue_pair < 2; ++queue_pair) {
        break_a_queue_pair(random);
    }
    pair.a.send(pair.a_to_b, 1, 0);
    ASSERT_TRUE(idle_for(1s));
    EXPECT_EQ(pair.a.warnings.size(), 1U);
}

TEST_F(Failover, HappensEvenIfTheDeviceWouldRetryForEver) {
    settings.retry_count = 7;
    Load load(start_two_rails());
    fabric::set_link(of_a[0], Link::silent);
    load.start();
    EXPECT_TRUE(load.finish());
}

TEST_F(Failover, APutIsCompleteOnlyOnceItIsInTheMemoryOfATargetWithSeveralDevices) {
    Pair& pair = start_two_rails();
    for (const std::size_t size : {8UL, 4 * kib, mib}) {
        Buffer from(Place::host, size);
        Buffer to(Place::host, size);
        const Memory& window = pair.a.expose(pair.a_to_b, to, Access::all);
        Memory& mine = pair.b.expose(pair.b_to_a, from, Access::local_read);
        from.fill(0, size, size);
        const VerbsCounts before = verbs_counts();
        for (int i = 0; i < 100; ++i) {
            pair.b.start(Direction::write, pair.b_to_a, mine, window);
        }
        ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
        EXPECT_EQ(to.check(0, size, size), std::nullopt);
        EXPECT_LT(verbs_counts().reads - before.reads, 25U) << "one flush serves many";
    }
}

TEST_F(Failover, ARepairedRailCarriesItsShareAgain) {
    start_two_rails();
    fabric::set_link(of_a[0], Link::silent);
    EXPECT_NEAR(shares(mib)[1], 1, 0.01);
    fabric::set_link(of_a[0], Link::up);
    EXPECT_TRUE(comes_to_carry(0, 0.5));
}

TEST_F(Failover, AWriteIsNotRepeatedWhileTheFirstCanStillLand) {
    Pair& pair = start_two_rails();
    Buffer from(Place::host, mib);
    Buffer to(Place::host, mib);
    from.fill(0, mib, 1);
    const Memory& theirs = pair.a.expose(pair.a_to_b, to, Access::all);
    fabric::set_link(of_a[0], Link::silent);
    drop_datagrams(true);  // so that `a` does not hear of it yet
    const Operation& put =
        pair.b.start(Direction::write, pair.b_to_a,
                     pair.b.expose(pair.b_to_a, from, Access::local_read), theirs);
    EXPECT_TRUE(idle_for(300ms));
    EXPECT_FALSE(put.reported);
    drop_datagrams(false);
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(to.check(0, mib, 1), std::nullopt);
    to.fill(0, mib, 2);
    fabric::set_link(of_a[0], Link::up);
    EXPECT_EQ(to.check(0, mib, 2), std::nullopt);
}

TEST_F(Failover, ARailThatConnectsButDropsLargePacketsIsRested) {
    Nic choked = rail(1, 1);
    choked.largest_packet = 1024;
    Pair& pair = start({rail(0, 1), choked}, {rail(0, 2), rail(1, 2)});
    for (int i = 0; i < 30; ++i) {
        EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    }
    EXPECT_LT(pair.b.counters.failures, 10U);
}

TEST_F(Failover, AnOutageOfTheOnlyRailIsRiddenOutAndALongOneIsAnError) {
    settings.peer_timeout = 6s;
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    Load load(pair);
    for (const Link outage : {Link::silent, Link::down}) {
        load.start();
        turn(pair, 20);
        fabric::set_link(of_a[0], outage);
        ASSERT_TRUE(idle_for(2s));
        fabric::set_link(of_a[0], Link::up);
        ASSERT_TRUE(load.finish());
    }
    fabric::set_link(of_a[0], Link::silent);
    load.start();
    ASSERT_TRUE(pair.run([&] { return pair.b.unfinished + pair.b.unsent == 0; }));
    EXPECT_EQ(pair.b.failures.at(0).first.values,
              (std::vector<std::string>{route_to(0, 1), "no answer", "6"}));
    EXPECT_EQ(pair.b.failures.at(0).second, &pair.b_to_a);
}

TEST_F(Failover, AnOutageWhileNothingIsUnderWayIsNoErrorHoweverLong) {
    settings.peer_timeout = 1s;
    Load load(start({rail(0, 1)}, {rail(0, 2)}));
    load.send(1);
    ASSERT_TRUE(load.finish() && idle_for(100ms));
    fabric::set_link(of_a[0], Link::down);
    ASSERT_TRUE(idle_for(2500ms));
    fabric::set_link(of_a[0], Link::up);
    load.start();
    EXPECT_TRUE(load.finish());
}

TEST_F(Failover, TimeForWhichTheJobIsSuspendedIsNotHeldAgainstAPeer) {
    settings.peer_timeout = 8s;
    Load load(start({rail(0, 1)}, {rail(0, 2)}));
    fabric::set_link(of_a[0], Link::silent);
    load.start();
    ASSERT_TRUE(idle_for(1500ms));  // by when each has asked the other for a sign of life
    skip_time(settings.peer_timeout);
    ASSERT_TRUE(idle_for(100ms));
    fabric::set_link(of_a[0], Link::up);
    EXPECT_TRUE(load.finish());
}

TEST_F(Failover, TheLossOfTheLastDeviceIsAnErrorAtOnce) {
    Pair& pair = start({rail(0, 1)}, {rail(0, 2)});
    pair.connect();
    fabric::set_link(of_a[0], Link::removed);
    ASSERT_TRUE(pair.run([&] { return !pair.a.failures.empty(); }));
    EXPECT_TRUE(pair.a.failed_with("device-failed"));
}

TEST_F(Failover, AStallUnderDeviceAtomicsIsRiddenOutAndEachRunsOnce) {
    for (const int rails : {1, 2}) {
        Pair& pair = rails == 2 ? start_two_rails() : start({rail(0, 1)}, {rail(0, 2)});
        Buffer word(Place::host, 8);
        const Memory& window = pair.a.expose(pair.a_to_b, word, Access::all);
        pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, window);
        std::uint64_t sum = 1;
        for (const Link stall : {Link::silent, Link::mute, Link::down}) {
            ASSERT_TRUE(pair.settle());
            const Operation& addition = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, window);
            fabric::set_link(of_a[0], stall);
            ASSERT_TRUE(idle_for(stall == Link::mute ? 1300ms : 100ms));
            fabric::set_link(of_a[0], Link::up);
            ASSERT_TRUE(pair.settle());
            EXPECT_EQ(addition.result, Result::done);
            EXPECT_EQ(addition.old_word, sum++);
            pair.b.start(Atomic{1, 0, 0}, pair.b_to_a, window);
        }
        ASSERT_TRUE(pair.settle());
        EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), sum);
        EXPECT_TRUE(pair.a.failures.empty() && pair.b.failures.empty());
    }
}

TEST_F(Failover, DeviceAtomicsOfUnknownOutcomeAreAnErrorAndAreNeverRepeated) {
    settings.peer_timeout = 1s;
    Pair& pair = start_two_rails();
    Buffer word(Place::host, 8);
    const Memory& window = pair.a.expose(pair.a_to_b, word, Access::all);
    pair.b.start(Atomic{1, 0, 0}, pair.b_to_a, window);
    ASSERT_TRUE(pair.settle());
    fabric::set_link(of_a[0], Link::mute);
    const Operation& addition = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, window);
    ASSERT_TRUE(pair.settle());
    fabric::set_link(of_a[0], Link::up);
    ASSERT_TRUE(idle_for(200ms));
    EXPECT_EQ(addition.result, Result::failed);
    EXPECT_TRUE(pair.b.failed_with("atomic-lost"));
    EXPECT_EQ(pair.b.failures.at(0).first.values.at(1), "packets get no answer; vendor code 0x81");
    EXPECT_EQ(pair.b.failures.at(0).second, nullptr) << "the peer is not to blame";
    EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), 1U);
}

TEST_F(Failover, AWindowMadeAfterARailDiedRunsDeviceAtomicsOnAnotherButAnOldOneCannot) {
    settings.peer_timeout = 1s;
    Pair& pair = start_two_rails();
    std::array words{Buffer(Place::host, 8), Buffer(Place::host, 8)};
    const Memory& old_window = pair.a.expose(pair.a_to_b, words[0], Access::all);
    fabric::set_link(of_a[0], Link::down);
    ASSERT_TRUE(pair.run([&] { return pair.b.counters.failures > 0; }));
    const Operation& on_new = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a,
                                           pair.a.expose(pair.a_to_b, words[1], Access::all));
    const Operation& on_old = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, old_window);
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(on_new.result, Result::done);
    EXPECT_EQ(on_old.result, Result::failed);
    EXPECT_TRUE(pair.run([&] { return pair.a.failed_with("atomic-rail-down"); }));
}

TEST_F(Failover, WhicheverCallFailsTheRanksWorkOrSayWhy) {
    settings.receive_buffers = 4;
    for (unsigned call = 1; !HasFailure(); ++call) {
        end();
        fabric::add_node({rail(0, 1), rail(1, 1)});
        fabric::add_node({rail(0, 2), rail(1, 2)});
        fabric::fail_call(call);
        try {
            Pair pair(settings);
            pair.connect();
            Buffer from(Place::host, mib);
            Buffer to(Place::host, mib);
            from.fill(0, mib, call);
            EXPECT_EQ(pair.move(Direction::write, from, to), Result::done) << call;
            EXPECT_EQ(to.check(0, mib, call), std::nullopt) << call;
            if (fabric::failure_pending()) {
                EXPECT_GT(call, 100U);
                break;
            }
        } catch (const Error& error) {
            EXPECT_STREQ(error.what(), "no-verbs") << call;
            EXPECT_TRUE(error.notice().values.at(1).starts_with("ibv_")) << call;
        }
    }
}

TEST_F(Failover, ASoakOfAHundredRandomCutsAndRepairsLosesAndDoublesNothing) {
    Pair& pair = start_two_rails();
    Load load(pair);
    auto random = seeded_random();
    for (int round = 0; round < 100; ++round) {
        load.start();
        turn(pair, random() % 60);
        const std::vector<fabric::Device*>& node = random() % 2 == 0 ? of_a : of_b;
        const std::size_t first = random() % 2;
        fabric::set_link(node[first],
                         std::array{Link::silent, Link::mute, Link::down}[random() % 3]);
        if (round % 10 == 9) {  // a stall
            fabric::set_link(node[1 - first], Link::mute);
            load.send(round == 49 ? 70'000 : 100);
            ASSERT_TRUE(idle_for(100ms));
            fabric::set_link(node[random() % 2], Link::up);
        }
        if (random() % 4 == 0) {  // a repair in mid-failover
            ASSERT_TRUE(idle_for(Millis(random() % 50)));
            fabric::set_link(node[first], Link::up);
        }
        ASSERT_TRUE(load.finish()) << "round " << round;
        fabric::set_link(node[0], Link::up);
        fabric::set_link(node[1], Link::up);
    }
    ASSERT_TRUE(idle_for(100ms) && load.finish());
    const auto both = [&](auto counter) {
        return pair.a.counters.*counter + pair.b.counters.*counter;
    };
    std::printf("%lu failed connections, %lu replays, %lu duplicates\n", both(&Counters::failures),
                both(&Counters::replays), both(&Counters::duplicates));
    EXPECT_GT(both(&Counters::replays), 0U);
    EXPECT_GT(both(&Counters::duplicates), 0U);
    EXPECT_GT(pair.a.counters.backlogged, 65'536U);
}

}  // namespace
}  // namespace vrdma::test
