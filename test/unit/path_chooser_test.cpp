// The choice between two copies and a read, on a clock that the test moves.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using namespace std::chrono_literals;

/// A program that sends long messages to one peer, and nothing else.
class Program {
  public:
    /// Returns how many of its messages were read. Each takes one of those times, and twice that
    /// after a change of path.
    int run(int messages, Nanos copied, Nanos read, std::size_t size = mib) {
        int reads = 0;
        for (int i = 0; i < messages; ++i) {
            const bool is_read = chooser_.reads(size);
            chooser_.note(size, time_, true);
            time_ +=
                (is_read ? read : copied) * (std::exchange(was_read_, is_read) != is_read ? 2 : 1);
            reads += is_read ? 1 : 0;
        }
        return reads;
    }

  private:
    matching::PathChooser chooser_;
    Clock::time_point time_;
    bool was_read_ = false;
};

TEST(PathChooser, SettlesOnTheFasterPathAndSeldomTriesTheOther) {
    for (const std::size_t size : {200 * kib, mib, 64 * mib}) {
        const Nanos usual(size / 10);
        EXPECT_LT(Program().run(10'000, usual, 3 * usual, size), 100) << size;
        EXPECT_GT(Program().run(10'000, usual, usual * 3 / 4, size), 9'800) << size;
    }
}

TEST(PathChooser, KeepsCopyingIfAReadGainsNoMoreThanChanceWould) {
    EXPECT_LT(Program().run(1000, 100us, 95us), 20);
}

TEST(PathChooser, MakesNoTrialInAProgramThatSpendsItsTimeElsewhere) {
    EXPECT_EQ(Program().run(1000, 2ms, 1ms), 0);
}

TEST(PathChooser, StopsReadingSoonAfterTheProgramBeginsToRewriteItsBuffer) {
    Program program;
    ASSERT_GT(program.run(1000, 100us, 70us), 900);
    EXPECT_LT(program.run(1000, 120us, 300us), 20);
}

TEST(PathChooser, TakesNoPauseOfTheProgramsForAReasonToRead) {
    Program program;
    program.run(100, 100us, 200us);
    EXPECT_EQ(program.run(20, 400us, 800us) + program.run(100, 100us, 200us), 0);
}

TEST(PathChooser, CountsTheWaitBehindABurstOfReadsThatStartAtOnce) {
    for (int burst = 2; burst < 12; ++burst) {
        matching::PathChooser chooser;
        Clock::time_point time;
        int reads = 0;
        for (int step = 0; step < 1000; ++step) {
            Nanos wait{};
            for (int i = 0; i < burst; ++i) {
                const bool is_read = chooser.reads(mib);
                chooser.note(mib, time, i == 0);
                time += is_read ? 1us : 50us;
                wait += is_read ? 300us : 50us;
                reads += is_read ? 1 : 0;
            }
            time += wait;
        }
        EXPECT_LT(reads, 20 * burst) << burst;
    }
}

TEST(PathChooser, DecidesHowASendGoesToAFarPeer) {
    const ProcessorAs chosen(Processor::Make::amd);
    constexpr std::size_t size = 200 * kib;
    World world(2, settings_for("shm"));
    world.flush(0, 1);
    auto& peer = static_cast<shm::LocalPeer&>(world[0].rank.meet(world[1].rank));
    const Tally& reads = world[1].rank.meet(world[0].rank).lane.counters[TransferPath::direct];
    const auto pass = [&] {
        for (int sample = 0; sample < 3; ++sample) {
            peer.out->end.gauge().note(1us);
        }
        const Post& receive = world[1].receive({0, 5}, size);
        ASSERT_TRUE(world.finish(world[0].send(1, 5, size, 1, {.blocking = true})));
        ASSERT_TRUE(world.finish(receive));
        EXPECT_TRUE(receive.holds(size, 1));
    };
    pass();
    EXPECT_EQ(reads.count, 0U);
    matching::PathChooser& chooser = matching::endpoint_of(peer).chooser;
    for (Clock::time_point time; !chooser.reads(size); time += 10us) {
        chooser.note(size, time, true);
    }
    pass();
    EXPECT_EQ(reads.count, 1U);
}

TEST(PathChooser, CopiesMessagesWhoseSizesVary) {
    Program program;
    ASSERT_GT(program.run(1000, 100us, 70us), 900);
    for (std::size_t i = 1; i < 100; ++i) {
        ASSERT_EQ(program.run(2, 100us, 70us, mib + i), 0);
    }
}

}  // namespace
}  // namespace vrdma::test
