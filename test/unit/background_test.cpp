// The background thread. After the calls that start something, no test here drives the transport.
#include <thread>

#include "bench/cuda.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

class BackgroundThreads : public EveryLane {
  protected:
    BackgroundThreads() { settings.background_progress = true; }

    /// Sleeps until `done()`, which is called under that rank's lock.
    static bool comes_about(Rank& rank, const std::function<bool()>& done) {
        for (int naps = 0; naps < 6000; ++naps) {
            std::this_thread::sleep_for(Millis(5));
            if (const std::scoped_lock guard(rank.transport.lock()); done()) {
                return true;
            }
        }
        return false;
    }
    /// Whether the rank has nothing left to do but to tell its program.
    static bool settles(Rank& rank) {
        return comes_about(rank, [&] {
            bool is_pending = false;
            ReportFace(rank.transport).visit_pending([&](const Pending& /*item*/) {
                is_pending = true;
            });
            return !is_pending && ProtocolFace(rank.transport).copier().idle();
        });
    }
};
INSTANTIATE_TEST_SUITE_P(Every, BackgroundThreads, lanes_between_ranks, lane_name);

TEST_P(BackgroundThreads, FinishAnExchangeOfAnyKindAndLeaveItsCallbacksToTheProgram) {
    bench::cuda::select_gpu(0);
    settings.chunk_size = 64 * kib;
    settings.unmatched_limit = 64 * kib;
    World world(2, settings, true);
    const Style on_device{.place = Place::device};
    for (const auto& [style, size, count] :
         {std::tuple(Style{}, mib, 1), std::tuple(Style{.packed = true}, mib, 1),
          std::tuple(on_device, mib, 1), std::tuple(on_device, kib, 3),
          std::tuple(Style{}, 8 * kib, 60)}) {
        std::vector<const Post*> receives(2 * count);
        for (int i = 0; i < 2 * count; ++i) {
            receives[i] = &world[i % 2].receive({1 - i % 2, 0}, size, style);
        }
        for (int i = 0; i < 2 * count; ++i) {
            world[1 - i % 2].send(i % 2, 0, size, i, style);
        }
        ASSERT_TRUE(settles(world[0].rank) && settles(world[1].rank)) << size;
        EXPECT_FALSE(receives.back()->ended && receives[receives.size() - 2]->ended);
        world[0].rank.transport.progress();
        world[1].rank.transport.progress();
        for (int i = 0; i < 2 * count; ++i) {
            EXPECT_TRUE(receives[i]->holds(size, i));
        }
    }
}

TEST_P(BackgroundThreads, SendWhatWaitsForAConnectionOrForRoomAndKeepOpenMpisMessagesInOrder) {
    Pair pair(settings);
    std::size_t arrived = 0;
    pair.b.on_receive = [&, program = std::this_thread::get_id()](Peer& /*from*/, Bytes message) {
        EXPECT_EQ(std::this_thread::get_id(), program);
        EXPECT_TRUE(is_message(message, 4 * kib, arrived++));
    };
    constexpr std::size_t count = 200;
    for (std::size_t i = 0; i < count; ++i) {
        pair.a.send(pair.a_to_b, 4 * kib, i);
    }
    ASSERT_TRUE(settles(pair.a));
    EXPECT_TRUE(run({&pair.b}, [&] { return arrived == count; }));
}

TEST_P(BackgroundThreads, KeepOutWhileTheirRankWaitsThoughItHasLostItsCore) {
    Pair pair(settings);
    pair.connect();
    Transport& transport = pair.b.transport;
    std::unique_lock guard(transport.lock());
    std::optional<Wait> wait(std::in_place, transport, Awaited::transport);
    guard.unlock();
    std::this_thread::sleep_for(Millis(20));
    const std::uint64_t before = ReportFace(transport).activity();
    pair.a.send(pair.a_to_b, 8, 0);
    transport.services().alarm.ring();
    std::this_thread::sleep_for(Millis(50));
    EXPECT_EQ(ReportFace(transport).activity(), before);
    guard.lock();
    wait.reset();
    guard.unlock();
    EXPECT_TRUE(
        comes_about(pair.b, [&] { return ReportFace(pair.b.transport).activity() != before; }));
}

TEST_P(BackgroundThreads, HoldOnlySoMuchOfOpenMpisMessages) {
    Pair pair(settings);
    constexpr std::size_t count = 600;
    for (std::size_t i = 0; i < count; ++i) {
        pair.a.send(pair.a_to_b, 16 * kib, i);
    }
    ASSERT_TRUE(comes_about(pair.a, [&] { return pair.a_to_b.bytes_to >= 4 * mib; }));
    std::this_thread::sleep_for(Millis(50));
    EXPECT_TRUE(comes_about(pair.a, [&] { return pair.a_to_b.bytes_to < 8 * mib; }));
    EXPECT_TRUE(pair.run([&] { return pair.b.inbox.size() == count; }));
}

TEST_P(BackgroundThreads, ServeAPassiveTarget) {
    bench::cuda::select_gpu(0);
    Pair pair(settings);
    Buffer window(Place::device, 300 * kib);
    Buffer from(Place::host, window.size());
    from.fill(0, from.size(), 1);
    const Memory& exposed = pair.a.expose(pair.a_to_b, window, Access::all);
    const Operation& put =
        pair.b.start(Direction::write, pair.b_to_a,
                     pair.b.expose(pair.b_to_a, from, Access::local_read), exposed);
    ASSERT_TRUE(run({&pair.b}, [&] { return put.reported.load(); }));
    EXPECT_EQ(window.check(0, window.size(), 1), std::nullopt);
    const Operation& addition = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, exposed);
    ASSERT_TRUE(run({&pair.b}, [&] { return addition.reported.load(); }));
    EXPECT_EQ(addition.old_word, load<std::uint64_t>({from.data(), from.size()}));
}

}  // namespace
}  // namespace vrdma::test
