// CUDA IPC, with the stand-in driver.
#include <list>
#include <thread>

#include "bench/cuda.hpp"
#include "doubles/libcuda/standin.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class Ipc : public testing::Test {
  protected:
    Ipc() {
        bench::cuda::select_gpu(0);
        standin_allow_ipc_within_process(true);
        settings.cuda_ipc = true;
    }
    ~Ipc() override {
        standin_allow_ipc_within_process(false);
        EXPECT_EQ(standin_counts().imports, 0U) << "a transport left a handle open";
    }

    /// Returns the bytes that went from one device buffer to the other in one copy.
    static std::uint64_t move(Pair& pair, Buffer& from, Direction direction = Direction::read) {
        static std::uint64_t seed = 0;
        Buffer to(Place::device, from.size());
        from.fill(0, from.size(), ++seed);
        standin_reset();
        EXPECT_EQ(pair.move(direction, from, to), Result::done);
        const StandinCounts counts = standin_counts();
        EXPECT_EQ(counts.waits, 0U);
        EXPECT_EQ(to.check(0, to.size(), seed), std::nullopt);
        return counts.bytes_between_devices;
    }

    Settings settings = settings_for("shm");
};

TEST_F(Ipc, CarriesGetsAndPutsInOneCopyBetweenRanksAndWithinOne) {
    for (const bool within : {false, true}) {
        settings.self_lane = within;
        Pair pair(settings);
        Buffer from(Place::device, mib);
        EXPECT_EQ(move(pair, from, Direction::read), mib);
        EXPECT_EQ(move(pair, from, Direction::write), mib);
        EXPECT_EQ(pair.a.counters.bounce_peak + pair.b.counters.bounce_peak, 0U);
    }
}

TEST_F(Ipc, NeedsNothingOfTheOwnerOnceItsAllocationIsOpen) {
    settings.cuda_default_stream = false;  // or only the owner would know that its kernels have run
    Pair pair(settings);
    Buffer from(Place::device, mib);
    Buffer to(Place::device, mib);
    move(pair, from);
    // For 5 ms after it first sees an allocation, the owner waits for copies that came before.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    from.fill(0, mib, 0);
    pair.b.start(Direction::read, pair.b_to_a, pair.b.expose(pair.b_to_a, to, Access::local_write),
                 pair.a.expose(pair.a_to_b, from, Access::remote_read));
    ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
    EXPECT_EQ(to.check(0, mib, 0), std::nullopt);
}

TEST_F(Ipc, WorksWithNoHandlesKept) {
    settings.cuda_ipc_handles = 0;
    Pair pair(settings);
    Buffer from(Place::device, mib);
    EXPECT_EQ(move(pair, from), mib);
    EXPECT_TRUE(pair.run([] { return standin_counts().imports == 0; }));
}

TEST_F(Ipc, KeepsAsManyHandlesAsAHaloExchangeOfManyFieldsNeeds) {
    Pair pair(settings);
    std::list<Buffer> fields;
    for (int round = 0; round < 2; ++round) {
        while (fields.size() < 100) {
            fields.emplace_back(Place::device, 4 * kib);
        }
        for (Buffer& field : fields) {
            ASSERT_EQ(move(pair, field), field.size());
        }
    }
    EXPECT_EQ(pair.b.counters.ipc_cache.misses, fields.size());
}

TEST_F(Ipc, OpensAnAllocationThatAnotherContextOfThisRankHasOpen) {
    Pair pair(settings);
    Buffer from(Place::device, mib);
    EXPECT_EQ(move(pair, from), mib);
    void* context = nullptr;
    bench::cuda::call("cuCtxCreate_v2", &context, 0U, 0);
    EXPECT_EQ(move(pair, from), mib);
    bench::cuda::call("cuCtxPopCurrent_v2", &context);
    EXPECT_EQ(pair.b.counters.fallbacks, 0U);
}

TEST_F(Ipc, IsNotUsedUnlessBothRanksHaveItOn) {
    Rank on(1, settings);
    Rank off(2, settings_for("shm"));
    Buffer from(Place::device, mib);
    Buffer to(Place::device, mib);
    standin_reset();
    for (const auto& [sink, source] : {std::pair(&on, &off), std::pair(&off, &on)}) {
        Peer& peer = sink->meet(*source);
        sink->start(Direction::read, peer, sink->expose(peer, to, Access::local_write),
                    source->expose(source->meet(*sink), from, Access::remote_read));
    }
    ASSERT_TRUE(run({&on, &off}, [&] { return on.unfinished + off.unfinished == 0; }));
    EXPECT_EQ(standin_counts().bytes_between_devices, 0U);
}

TEST_F(Ipc, StagesAndNamesTheCallWhenTheDriverRefuses) {
    for (const std::string call : {"cuIpcGetMemHandle", "cuIpcOpenMemHandle"}) {
        Pair pair(settings);
        Buffer from(Place::device, mib);
        standin_fail(call.c_str(), 1);
        EXPECT_LE(move(pair, from), mib);
        EXPECT_EQ(pair.b.counters.shm[TransferPath::staged].bytes, mib);
        standin_fail(call.c_str(), 0);
        const Counters& counters = (pair.a.counters.fallbacks > 0 ? pair.a : pair.b).counters;
        ASSERT_EQ(counters.fallback_reasons.size(), 1U);
        EXPECT_TRUE(counters.fallback_reasons.begin()->first.starts_with("CUDA IPC: " + call));
        EXPECT_TRUE(pair.a.failures.empty() && pair.b.failures.empty());
    }
}

TEST_F(Ipc, TriesAgainLaterToOpenWhatWouldNotOpen) {
    Pair pair(settings);
    Buffer from(Place::device, mib);
    standin_fail("cuIpcOpenMemHandle", 1);
    move(pair, from);
    standin_fail("cuIpcOpenMemHandle", 0);
    const Millis later = now() + Millis(1100);
    ASSERT_TRUE(pair.run([later] { return now() > later; }));
    EXPECT_EQ(move(pair, from), mib);
    EXPECT_EQ(pair.b.counters.shm[TransferPath::ipc].bytes, mib);
}

TEST_F(Ipc, FailsATransferWhoseOwnerHasGoneWithoutAnswering) {
    Rank sink(1, settings);
    std::optional<Rank> source(std::in_place, 2, settings);
    Buffer from(Place::device, mib);
    Buffer to(Place::device, mib);
    Peer& peer = sink.meet(*source);
    const Transfer& transfer =
        sink.start(Direction::read, peer, sink.expose(peer, to, Access::local_write),
                   source->expose(source->meet(sink), from, Access::remote_read));
    source.reset();
    ASSERT_TRUE(run({&sink}, [&] { return sink.unfinished == 0; }));
    EXPECT_EQ(transfer.result, Result::failed);
    EXPECT_TRUE(sink.failed_with("neighbour-lost"));
}

}  // namespace
}  // namespace vrdma::test
