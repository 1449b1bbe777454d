// Device buffers, whichever context or thread they are used from. With one GPU, a second context on
// it plays the part of a second GPU.
#include <thread>

#include "mpi/gpu.hpp"
// This one needs mpi.h first.
#include <mpi-ext.h>

namespace vrdma::test {
namespace {

void* current_context() {
    void* context = nullptr;
    cuda::call("cuCtxGetCurrent", &context);
    return context;
}

void* another_context() {
    static void* const context = [] {
        void* made = nullptr;
        cuda::call("cuCtxCreate_v2", &made, 0U, (rank() + 1) % cuda::gpu_count());
        cuda::call("cuCtxPopCurrent_v2", &made);
        return made;
    }();
    return context;
}

void check_both_sizes() {
    for (const std::size_t size : short_and_long) {
        check_message(device, device, size);
    }
}

bool has_primary_context(int gpu) {
    unsigned flags = 0;
    int active = 0;
    cuda::call("cuDevicePrimaryCtxGetState", gpu, &flags, &active);
    return active != 0;
}

using DeviceContexts = Device;

TEST_F(DeviceContexts, TheGpuCanBeChangedAndChangedBack) {
    for (void* context : {current_context(), another_context(), current_context()}) {
        cuda::call("cuCtxSetCurrent", context);
        check_both_sizes();
        check_strided(device, device, true, true);
        EXPECT_EQ(current_context(), context);
    }
}

TEST_F(DeviceContexts, BuffersOfTwoGpusCanBeInFlightAtOnce) {
    const std::array contexts{current_context(), another_context()};
    const int next = (rank() + 1) % ranks();
    const int previous = (rank() + ranks() - 1) % ranks();
    for (const std::size_t size : short_and_long) {
        Buffer from(device, size);
        from.fill(0, size, rank());
        cuda::call("cuCtxSetCurrent", contexts[1]);
        const Buffer to(device, size);
        for (const auto& [target, source] :
             {std::pair(next, previous), std::pair(rank(), rank())}) {
            MPI_Sendrecv(from.data(), static_cast<int>(size), MPI_BYTE, target, 0, to.data(),
                         static_cast<int>(size), MPI_BYTE, source, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
            EXPECT_EQ(to.check(0, size, source), std::nullopt);
        }
        cuda::call("cuCtxSetCurrent", contexts[0]);
    }
}

TEST_F(DeviceContexts, AThreadWithNoContextCanSendAndReceive) {
    for (const char* allocator : {"cuMemAlloc_v2", "cuMemAllocAsync"}) {
        for (const std::size_t size : short_and_long) {
            std::byte* data = nullptr;
            cuda::call(allocator, &data, size, nullptr);
            Buffer buffer(device, data, size);
            buffer.fill(0, size, rank());
            std::thread([&] { pass(data, size); }).join();
            EXPECT_TRUE(rank() > 1 || !buffer.check(0, size, 0));
            cuda::call("cuMemFree_v2", data);
        }
    }
}

#if OMPI_MAJOR_VERSION >= 5
TEST_F(DeviceContexts, OpenMpiSaysThatItTakesCudaBuffersHoweverItWasBuilt) {
    EXPECT_EQ(MPIX_Query_cuda_support(), 1);
}
#endif

// These each need a process of their own.

TEST(FreshGpu, RanksThatUseOnlyTheLastGpuOrNoneGetNoOtherContext) {
    const int last = cuda::gpu_count() - 1;
    const bool uses_gpu = rank() != 1;
    if (uses_gpu) {
        cuda::select_gpu(last);
    }
    check_all_to_all(uses_gpu ? device : Place::host, uses_gpu ? device : Place::host, 6,
                     256 * kib);
    for (int gpu = 0; gpu <= last; ++gpu) {
        EXPECT_EQ(has_primary_context(gpu), uses_gpu && gpu == last) << "GPU " << gpu;
    }
    EXPECT_EQ(current_context() != nullptr, uses_gpu);
}

TEST(ResetGpu, TheProgramCanGoOnAfterAResetAndFinalizeAfterAnother) {
    const int gpu = rank() % cuda::gpu_count();
    for (int round = 0; round < 2; ++round) {
        cuda::select_gpu(gpu);
        check_both_sizes();
        // The reset frees it, while the peer still has it open.
        std::byte* data = nullptr;
        cuda::call("cuMemAlloc_v2", &data, mib);
        Buffer left_behind(device, data, mib);
        check_pass(left_behind, 0, mib);
        MPI_Barrier(MPI_COMM_WORLD);
        cuda::call("cuDevicePrimaryCtxReset_v2", gpu);
        check_all_to_all(Place::host, Place::host, 2, 100 * kib);
    }
}

}  // namespace
}  // namespace vrdma::test
