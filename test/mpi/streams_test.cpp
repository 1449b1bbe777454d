// Device messages beside the program's own streams: what they wait for, and that no call blocks.
#include <algorithm>
#include <list>
#include <thread>

#include "mpi/gpu.hpp"

namespace vrdma::test {
namespace {

constexpr std::uintptr_t per_thread_stream = 2;

/// Rank 0 sends and rank 1 receives.
MPI_Request start_pass(const Buffer& buffer) {
    MPI_Request request = MPI_REQUEST_NULL;
    const int size = static_cast<int>(buffer.size());
    if (rank() == 0) {
        MPI_Isend(buffer.data(), size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
    } else if (rank() == 1) {
        MPI_Irecv(buffer.data(), size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    }
    return request;
}

bool ends_within(double seconds, MPI_Request& request) {
    int complete = 0;
    for (const double start = MPI_Wtime(); complete == 0 && MPI_Wtime() < start + seconds;) {
        MPI_Test(&request, &complete, MPI_STATUS_IGNORE);
    }
    return complete != 0;
}

using DeviceStreams = Device;

TEST_F(DeviceStreams, ASendSeesAKernelOnItsThreadsOwnDefaultStream) {
    Gate gate(per_thread_stream);
    for (const std::size_t size : short_and_long) {
        Buffer buffer(device, size);
        check_pass(buffer, 0, size);
        gate.close();
        cuda::call("cuMemsetD8Async", buffer.data(), static_cast<unsigned char>(5 + rank()), size,
                   per_thread_stream);
        const std::jthread timer([&gate] {
            std::this_thread::sleep_for(std::chrono::milliseconds(rank() == 0 ? 40 : 10));
            gate.open();
        });
        pass(buffer.data(), size);
        std::vector<std::byte> found(size);
        buffer.read(0, found);
        EXPECT_TRUE(rank() > 1 || found == std::vector(size, std::byte{5})) << size;
    }
}

// As an NCCL kernel does, each rank's kernel ends only once its peer has got further.
TEST_F(DeviceStreams, AMessageBehindAKernelDoesNotHoldUpTheRank) {
    if (!under_own_pml()) {
        return;  // ob1 asks for each short message's data at once
    }
    Gate gate;
    for (const std::size_t size : short_and_long) {
        Buffer buffer(device, size);
        check_pass(buffer, 0, size);
        for (const int busy : {0, 1}) {
            buffer.fill(0, size, rank() + 10 * busy);
            if (rank() == busy) {
                gate.close();
            }
            MPI_Request request = start_pass(buffer);
            EXPECT_TRUE(rank() != busy || !ends_within(0.05, request));
            MPI_Barrier(MPI_COMM_WORLD);
            gate.open();
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            EXPECT_TRUE(rank() > 1 || !buffer.check(0, size, 10 * busy));
        }
    }
}

TEST_F(DeviceStreams, MessagesLeaveAnotherThreadsGraphCaptureWhole) {
    void* context = nullptr;
    cuda::call("cuCtxGetCurrent", &context);
    const auto in_another_thread = [context](auto work) {
        std::thread([&] {
            cuda::call("cuCtxSetCurrent", context);
            work();
        }).join();
    };
    constexpr unsigned non_blocking = 1;
    constexpr int global_mode = 0;
    for (const std::size_t size : short_and_long) {
        Buffer buffer(device, size);
        buffer.fill(0, size, rank());
        void* stream = nullptr;
        std::atomic<int> stage = 0;
        cuda::call("cuStreamCreate", &stream, non_blocking);
        std::jthread capturer(in_another_thread, [&] {
            void* graph = nullptr;
            cuda::call("cuStreamBeginCapture_v2", stream, global_mode);
            stage = 1;
            stage.notify_all();
            stage.wait(1);
            EXPECT_NO_THROW(cuda::call("cuStreamEndCapture", stream, &graph));
        });
        stage.wait(0);
        pass(buffer.data(), size);
        MPI_Barrier(MPI_COMM_WORLD);
        stage = 2;
        stage.notify_all();
        capturer.join();
        EXPECT_TRUE(rank() > 1 || !buffer.check(0, size, 0));
    }
}

/// With btl_vrdma_cuda_default_stream 0.
using Unfenced = Device;

TEST_F(Unfenced, AMessageGoesWhileAKernelHoldsTheDefaultStream) {
    Gate gate;
    for (const std::size_t size : short_and_long) {
        Buffer buffer(device, size);
        check_pass(buffer, 0, size);
        buffer.fill(0, size, rank());
        gate.close();
        MPI_Request request = start_pass(buffer);
        const bool ended = ends_within(30, request);
        gate.open();
        ASSERT_TRUE(ended);
        EXPECT_TRUE(rank() > 1 || !buffer.check(0, size, 0));
    }
}

using CountedStreams = Counted;

TEST_F(CountedStreams, AWindowOfShortMessagesMakesNoBlockingWait) {
    constexpr std::size_t window = 64;
    std::list<Buffer> buffers;
    while (buffers.size() < window) {
        buffers.emplace_back(device, kib).fill(0, kib, rank() == 0 ? buffers.size() : 0);
    }
    reset();
    std::vector<MPI_Request> requests;
    std::ranges::transform(buffers, std::back_inserter(requests), start_pass);
    MPI_Waitall(window, requests.data(), MPI_STATUSES_IGNORE);
    const StandinCounts seen = counts();
    std::printf("rank %d: %lu copies, %lu waits\n", rank(),
                seen.copies_to_host + seen.copies_to_device, seen.waits);
    EXPECT_EQ(seen.waits, 0U);
    EXPECT_EQ(seen.unpinned_bytes, 0U);
    EXPECT_TRUE(rank() != 0 || seen.most_in_flight > 1) << "the copies are batched";
    for (std::uint64_t seed = 1; const Buffer& buffer : buffers) {
        EXPECT_EQ(buffer.check(0, kib, seed++), std::nullopt);
    }
}

TEST_F(CountedStreams, ProgressCallsTheDriverOnlyForTheOldestEventThatItWaitsFor) {
    constexpr std::uint64_t calls = 1000;
    const auto make_progress = [] {
        reset();
        for (std::uint64_t call = 0; call < calls; ++call) {
            int found = 0;
            MPI_Iprobe(MPI_ANY_SOURCE, 99, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
        return counts();
    };
    Buffer buffer(device, kib);
    Gate gate;
    check_pass(buffer, 0, kib);
    gate.close();
    std::vector<MPI_Request> requests(20);
    std::ranges::generate(requests, [&] { return start_pass(buffer); });
    EXPECT_LE(make_progress().event_queries, calls + 1);
    gate.open();
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    EXPECT_EQ(make_progress().calls, 0U);
}

}  // namespace
}  // namespace vrdma::test
