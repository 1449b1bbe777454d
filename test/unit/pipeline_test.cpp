// Device memory on every lane, with the stand-in driver.
#include <list>

#include "bench/cuda.hpp"
#include "doubles/libcuda/standin.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

class Pipeline : public EveryLane {
  protected:
    Pipeline() {
        bench::cuda::select_gpu(0);
        settings.chunk_size = 64 * kib;
    }

    /// Moves a pattern, and returns what the driver saw of it.
    static StandinCounts move(Pair& pair, Direction direction, Place from_place, Place to_place,
                              std::size_t size, std::size_t copies_at_once = 0) {
        Buffer from(from_place, size);
        Buffer to(to_place, size);
        from.fill(0, size, size);
        standin_reset();
        standin_await_copies(copies_at_once);
        EXPECT_EQ(pair.move(direction, from, to), Result::done);
        const StandinCounts counts = standin_counts();
        EXPECT_EQ(to.check(0, size, size), std::nullopt)
            << size << " bytes from " << name_of(from_place) << " to " << name_of(to_place);
        return counts;
    }
};
INSTANTIATE_TEST_SUITE_P(Every, Pipeline, every_lane, lane_name);

TEST_P(Pipeline, MovesEveryPairingThroughPinnedMemoryWithoutWaiting) {
    Pair pair(settings);
    const std::size_t chunk = settings.chunk_size;
    for (const Direction direction : {Direction::read, Direction::write}) {
        for (const auto& [from, to] :
             {std::pair(Place::device, Place::device), std::pair(Place::device, Place::host),
              std::pair(Place::host, Place::device)}) {
            for (const std::size_t size : {1UL, chunk - 1, chunk, chunk + 1, 5 * chunk + 3}) {
                const StandinCounts counts = move(pair, direction, from, to, size);
                EXPECT_EQ(counts.unpinned_bytes, 0U);
                EXPECT_EQ(counts.waits, 0U);
            }
        }
    }
}

TEST_P(Pipeline, FollowsItsDepthAndChunkSize) {
    for (const auto& [depth, chunk] : {std::pair(1UL, 64 * kib), std::pair(3UL, 20'000UL)}) {
        settings.depth = depth;
        settings.chunk_size = chunk;
        Pair pair(settings);
        const StandinCounts counts =
            move(pair, Direction::read, Place::device, Place::host, 10 * chunk, depth);
        EXPECT_EQ(counts.copies_to_host, 10U);
        EXPECT_EQ(counts.largest_copy, chunk);
        EXPECT_EQ(counts.most_in_flight, depth);
        EXPECT_EQ(pair.a.counters.bounce_peak, depth * chunk);
    }
}

TEST_P(Pipeline, WaitsForKernelsThatWereLaunchedBeforeIt) {
    Pair pair(settings);
    constexpr std::size_t size = 200 * kib;
    Buffer from(Place::device, size);
    Buffer to(Place::device, size);
    const auto launch = [](Buffer& buffer, unsigned char value) {
        bench::cuda::call("cuMemsetD8Async", buffer.data(), value, buffer.size(), nullptr);
    };
    launch(from, 7);
    launch(to, 9);
    ASSERT_EQ(pair.move(Direction::read, from, to), Result::done);
    std::vector<std::byte> found(size);
    to.read(0, found);
    EXPECT_EQ(std::ranges::count(found, std::byte{7}), size);
}

/// By either rank, as a get or a put, pinned or not.
void start_somehow(Pair& pair, Buffer& from, Buffer& to, std::mt19937_64& random) {
    const bool by_a = random() % 2 == 0;
    const bool get = random() % 2 == 0;
    Rank& origin = by_a ? pair.a : pair.b;
    Peer& target = by_a ? pair.a_to_b : pair.b_to_a;
    pair.a.can_pin = random() % 2 == 0;
    pair.b.can_pin = random() % 2 == 0;
    origin.start(get ? Direction::read : Direction::write, target,
                 origin.expose(target, get ? to : from, Access::all),
                 (by_a ? pair.b : pair.a)
                     .expose(by_a ? pair.b_to_a : pair.a_to_b, get ? from : to, Access::all));
    for (std::size_t turns = random() % 4; turns > 0; --turns) {
        (random() % 2 == 0 ? pair.a : pair.b).transport.progress();
    }
}

TEST_P(Pipeline, ManyTransfersBothWaysNeitherDeadlockNorMix) {
    settings.chunk_size = 4 * kib;
    auto random = seeded_random();
    for (const std::size_t depth : {1, 4}) {
        settings.depth = depth;
        Pair pair(settings);
        std::list<Buffer> sources;
        std::list<Buffer> targets;
        for (std::uint64_t seed = 0; seed < 60; ++seed) {
            const std::size_t size = 1 + random() % (30 * kib);
            const auto place = [&] { return random() % 3 == 0 ? Place::host : Place::device; };
            Buffer& from = sources.emplace_back(place(), size);
            Buffer& to = targets.emplace_back(place(), size);
            from.fill(0, size, seed);
            start_somehow(pair, from, to, random);
        }
        ASSERT_TRUE(pair.settle());
        std::uint64_t seed = 0;
        for (const Buffer& to : targets) {
            ASSERT_EQ(to.check(0, to.size(), seed++), std::nullopt);
        }
        EXPECT_LE(pair.a.counters.bounce_peak, 2 * depth * settings.chunk_size);
    }
}

TEST_P(Pipeline, CarriesOnUnpinnedWithOneWarningIfCudaRefusesToRegister) {
    std::vector<std::string> warnings;
    standin_fail("cuMemHostRegister", 1);
    Pair pair(settings, {.warn = [&](const std::string& cause) { warnings.push_back(cause); }});
    const StandinCounts counts = move(pair, Direction::read, Place::device, Place::device, mib);
    standin_fail("cuMemHostRegister", 0);
    EXPECT_EQ(counts.unpinned_bytes, 2 * mib);
    ASSERT_EQ(warnings.size(), pair.other ? 2U : 1U);
    EXPECT_EQ(warnings[0], "cuMemHostRegister returned CUDA_ERROR_UNKNOWN");
}

TEST_P(Pipeline, NamesTheDriverCallThatFailedAndEndsTheTransfer) {
    for (const std::string call : {"cuMemcpyAsync", "cuEventRecord", "cuEventQuery"}) {
        for (const unsigned nth : {1, 2, 7}) {
            Pair pair(settings);
            Buffer from(Place::device, 8 * settings.chunk_size);
            Buffer to(Place::device, from.size());
            standin_fail("cuStreamWriteValue32", call.starts_with("cuEvent") ? 1 : 0);
            standin_fail(call.c_str(), nth);
            EXPECT_EQ(pair.move(Direction::read, from, to), Result::failed);
            standin_fail(call.c_str(), 0);
            standin_fail("cuStreamWriteValue32", 0);
            const Rank& hit = pair.a.failed_with("driver-failed") ? pair.a : pair.b;
            ASSERT_TRUE(hit.failed_with("driver-failed"));
            EXPECT_TRUE(hit.failures[0].first.values[0].starts_with(call));
            EXPECT_EQ(hit.failures[0].second, nullptr) << "no peer is to blame";
            bench::cuda::call("cuCtxSynchronize");
        }
    }
}

TEST_P(Pipeline, UsesEachBuffersOwnGpuAndLeavesTheThreadsContextAlone) {
    Pair pair(settings);
    Buffer from(Place::device, 300 * kib);
    from.fill(0, from.size(), 1);
    bench::cuda::select_gpu(1);
    Buffer to(Place::device, from.size());
    bench::cuda::call("cuCtxSetCurrent", nullptr);
    standin_reset();
    EXPECT_EQ(pair.move(Direction::read, from, to), Result::done);
    EXPECT_EQ(standin_counts().unpinned_bytes, 0U);
    void* context = &context;
    bench::cuda::call("cuCtxGetCurrent", &context);
    EXPECT_EQ(context, nullptr);
    bench::cuda::select_gpu(1);
    EXPECT_EQ(to.check(0, to.size(), 1), std::nullopt);
}

TEST(Arenas, AreRegisteredWithCudaInOneCallEach) {
    bench::cuda::select_gpu(0);
    World world(2, settings_for("shm"), true);
    standin_reset();
    for (const std::size_t size : {8UL, 3 * kib, 10 * kib, 4 * mib, 9 * mib}) {
        world[0].send(1, 0, size, size, {.place = Place::device});
        const Post& receive = world[1].receive({0, 0}, size, {.place = Place::device});
        ASSERT_TRUE(world.finish(receive));
    }
    EXPECT_EQ(standin_counts().registrations, 7U)
        << "two arenas and the flags each, and the sender's mapped";
    EXPECT_EQ(standin_counts().unpinned_bytes, 0U);
}

TEST(StagingAhead, BeginsWhileTheRtsTravelsAndGivesWayToAMessageThatIsReceivedFirst) {
    bench::cuda::select_gpu(0);
    Settings settings = settings_for("shm");
    settings.chunk_size = 64 * kib;
    World world(2, settings, true);
    const Style style{.place = Place::device};
    for (const bool in_order : {true, false}) {
        standin_reset();
        const Post& last_send =
            (world[0].send(1, 0, mib, 0, style), world[0].send(1, 1, mib, 1, style));
        ASSERT_TRUE(run({&world[0].rank},
                        [&] { return standin_counts().copies_to_host == settings.depth; }));
        for (const int tag : {in_order ? 0 : 1, in_order ? 1 : 0}) {
            const Post& receive = world[1].receive({0, tag}, mib);
            ASSERT_TRUE(world.finish(receive));
            EXPECT_TRUE(receive.holds(mib, tag));
        }
        EXPECT_EQ(standin_counts().copies_to_host, 32 + (in_order ? 0 : settings.depth));
        ASSERT_TRUE(
            world.run([&] { return last_send.ended && world[0].rank.counters.bounce_bytes == 0; }));
        world.flush(1, 0);
    }
}

TEST(StalledPeer, HoldsOnlyItsShareOfTheBounceBuffers) {
    bench::cuda::select_gpu(0);
    Settings settings = settings_for("shm");
    settings.chunk_size = 4 * kib;
    Pair pair(settings);
    Rank stalled(3, settings);
    Buffer from(Place::device, mib);
    Buffer to(Place::host, mib);
    Peer& owner = stalled.meet(pair.a);
    for (int i = 0; i < 50; ++i) {
        stalled.start(Direction::read, owner, stalled.expose(owner, to, Access::local_write),
                      pair.a.expose(pair.a_to_b, from, Access::remote_read));
    }
    pair.b.start(Direction::read, pair.b_to_a, pair.b.expose(pair.b_to_a, to, Access::local_write),
                 pair.a.expose(pair.a_to_b, from, Access::remote_read));
    EXPECT_TRUE(pair.run([&] {
        return pair.b.unfinished == 0 &&
               pair.a.counters.bounce_bytes == settings.depth * settings.chunk_size;
    }));
}

}  // namespace
}  // namespace vrdma::test
