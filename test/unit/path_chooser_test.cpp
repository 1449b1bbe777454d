// The choice of path, on a clock that the test moves.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using namespace std::chrono_literals;
using matching::PathChooser;

class Program {
  public:
    /// Returns its time over that of a program that takes the better path each time.
    double run(int messages, std::chrono::nanoseconds ring, std::chrono::nanoseconds cma) {
        const auto start = time_;
        for (int i = 0; i < messages; ++i) {
            const ShmPath path = chooser_.choose(size, time_);
            time_ += path == ShmPath::ring ? ring : cma;
            time_ += std::exchange(last_, path) != path ? 3 * std::min(ring, cma) : 0ns;  // cold
        }
        return std::chrono::duration<double>(time_ - start) / (messages * std::min(ring, cma));
    }

  private:
    static constexpr std::size_t size = 128 * kib;

    PathChooser chooser_{size, mib, ShmPath::ring};
    PathChooser::Time time_;
    ShmPath last_ = ShmPath::ring;
};

TEST(PathChooser, SettlesOnWhicheverPathIsFasterAndSpendsLittleOnTrials) {
    for (const auto slower : {12us, 20us, 50us}) {
        EXPECT_LT(Program().run(50'000, 10us, slower), 1.04) << slower.count();
        EXPECT_LT(Program().run(50'000, slower, 10us), 1.04) << slower.count();
    }
}

TEST(PathChooser, KeepsItsGuessAgainstAGainThatMayBeChance) {
    PathChooser chooser(mib, mib, ShmPath::ring);
    PathChooser::Time time;
    int on_ring = 0;
    for (int i = 0; i < 1000; ++i) {
        const bool takes_ring = chooser.choose(mib, time) == ShmPath::ring;
        time += takes_ring ? 100us : 95us;
        on_ring += takes_ring ? 1 : 0;
    }
    EXPECT_GT(on_ring, 800);
}

TEST(PathChooser, LeavesAShortExchangeOnCrossMemoryAttach) {
    PathChooser chooser(2 * mib, mib, ShmPath::cma);
    for (int i = 0; i < 30; ++i) {
        ASSERT_EQ(chooser.choose(2 * mib, PathChooser::Time(i * 300us)), ShmPath::cma) << i;
    }
}

TEST(PathChooser, FollowsSoonWhenItsPathBecomesTheSlowerOne) {
    Program program;
    program.run(1000, 10us, 50us);
    program.run(100, 40us, 15us);
    EXPECT_LT(program.run(1000, 40us, 15us), 1.1);
}

TEST(PathChooser, FindsInTimeThatTheOtherPathHasBecomeFaster) {
    Program program;
    program.run(1000, 10us, 50us);
    program.run(10'000, 10us, 5us);
    EXPECT_LT(program.run(1000, 10us, 5us), 1.1);
}

}  // namespace
}  // namespace vrdma::test
