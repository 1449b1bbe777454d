#include "bench/cuda.hpp"
#include "doubles/libcuda/standin.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

using cuda_reg::Pool;
using cuda_reg::Region;
using cuda_reg::Registry;

TEST(Pool, HandsOutEachBufferOnceAndStopsAtItsCap) {
    Registry registry;
    Pool pool(registry, {1000, 5, 3, Access::none});
    auto random = seeded_random();
    std::vector<std::pair<cuda_reg::Buffer*, std::uint64_t>> held;
    for (std::uint64_t turn = 0; turn < 5000; ++turn) {
        if (held.empty() || random() % 100 < 55) {
            EXPECT_EQ(pool.exhausted(), held.size() == 15);
            cuda_reg::Buffer* buffer = pool.take();
            ASSERT_EQ(buffer == nullptr, held.size() == 15);
            if (buffer != nullptr) {
                bench::fill_pattern({buffer->data, 1000}, turn);
                held.emplace_back(buffer, turn);
            }
        } else {
            std::swap(held[random() % held.size()], held.back());
            const auto [buffer, seed] = held.back();
            ASSERT_TRUE(is_message({buffer->data, 1000}, 1000, seed));
            Pool::give(buffer);
            held.pop_back();
        }
    }
}

TEST(Pool, GivesNullWhenMemoryCannotBeHad) {
    Registry registry;
    Pool pool(registry, {SIZE_MAX / 4, 1, 1, Access::none});
    EXPECT_EQ(pool.take(), nullptr);
    EXPECT_THROW(pool.grow(), std::system_error);
}

TEST(Region, IsRegisteredWithCudaOnceAContextShowsUpAndNeverMakesOne) {
    bench::cuda::gpu_count();
    bench::cuda::call("cuCtxSetCurrent", nullptr);
    const StandinCounts before = standin_counts();
    {
        Registry registry;
        const Region early(registry, mib, Access::none);
        registry.catch_up();
        EXPECT_EQ(standin_counts().registered_bytes, before.registered_bytes);
        EXPECT_EQ(standin_counts().contexts, before.contexts);

        bench::cuda::select_gpu(0);
        registry.catch_up();
        const Region late(registry, mib, Access::none);
        EXPECT_EQ(standin_counts().registered_bytes, before.registered_bytes + 2 * mib);
        bench::cuda::call("cuCtxSetCurrent", nullptr);
    }
    EXPECT_EQ(standin_counts().registered_bytes, before.registered_bytes);
}

TEST(Region, IsLeftUnregisteredOnRequest) {
    bench::cuda::select_gpu(0);
    const std::uint64_t before = standin_counts().registered_bytes;
    Registry registry({.register_with_cuda = false, .warn = nullptr});
    const Region region(registry, mib, Access::none);
    registry.catch_up();
    EXPECT_EQ(standin_counts().registered_bytes, before);
}

TEST(Registry, TellsDeviceMemoryFromHostMemoryPinnedOrNot) {
    bench::cuda::select_gpu(0);
    Registry registry;
    const Buffer device(Place::device, 100);
    const Buffer host(Place::host, 100);
    const Region pinned(registry, 100, Access::none);
    EXPECT_NE(registry.locate(device.data() + 50), nullptr);
    EXPECT_EQ(registry.locate(host.data()), nullptr);
    EXPECT_EQ(registry.locate(pinned.data()), nullptr);
}

TEST(StandinDeathTest, FaultsWhenTheCpuTouchesDeviceMemory) {
    bench::cuda::select_gpu(0);
    const Buffer device(Place::device, 100);
    EXPECT_DEATH(*static_cast<volatile std::byte*>(device.data()) = {}, "");
}

TEST(Standin, CopiesLateSoThatAMissingWaitShows) {
    bench::cuda::select_gpu(0);
    Registry registry;
    const Region pinned(registry, 100, Access::none);
    Buffer device(Place::device, 100);
    device.fill(0, 100, 1);
    bench::cuda::call("cuMemcpyAsync", pinned.data(), device.data(), device.size(), nullptr);
    EXPECT_FALSE(is_message({pinned.data(), 100}, 100, 1));
    bench::cuda::call("cuStreamSynchronize", nullptr);
    EXPECT_TRUE(is_message({pinned.data(), 100}, 100, 1));
}

}  // namespace
}  // namespace vrdma::test
