// Device buffers. The Device suite runs unchanged on a real GPU; the Counted suite needs the
// stand-in driver's counts. The GPU is chosen after MPI_Init.
#include <algorithm>

#include "bench/cuda.hpp"
#include "doubles/libcuda/standin.hpp"
#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

namespace cuda = bench::cuda;

constexpr Place device = Place::device;
constexpr std::array pairings{std::pair(device, device), std::pair(device, Place::host),
                              std::pair(Place::host, device)};

class Device : public testing::Test {
  protected:
    Device() { cuda::select_gpu(rank() % cuda::gpu_count()); }
};

TEST_F(Device, EveryByteArrivesAroundEachThreshold) {
    for (const auto& [from, to] : pairings) {
        for (const std::size_t size : sizes_around_thresholds()) {
            check_message(from, to, size);
        }
    }
}

TEST_F(Device, SynchronousAndBufferedSendsArrive) {
    for (const auto& [from, to] : pairings) {
        check_message(from, to, 100, MPI_Ssend);
        check_message(from, to, 100 * kib, MPI_Ssend);
        check_buffered(from, to);
    }
}

TEST_F(Device, NonContiguousMessagesArrive) {
    for (const auto& [from, to] : pairings) {
        check_strided(from, to, true, true);
        check_strided(from, to, true, false);
        check_strided(from, to, false, true);
    }
}

TEST_F(Device, ManyTransfersInEveryDirectionAtOnceArrive) {
    for (const auto& [from, to] : pairings) {
        check_all_to_all(from, to, 40, 256 * kib);
    }
}

TEST_F(Device, ASendSeesTheKernelThatWasLaunchedBeforeIt) {
    for (const std::size_t size : {100UL, 2 * mib}) {
        const Buffer buffer(device, size);
        const auto value = static_cast<unsigned char>(rank() == 0 ? 7 : 9);
        cuda::call("cuMemsetD8Async", buffer.data(), value, size, nullptr);
        pass(buffer.data(), size);
        std::vector<std::byte> found(size);
        buffer.read(0, found);
        EXPECT_TRUE(rank() > 1 || std::ranges::count(found, std::byte{7}) == std::ssize(found));
    }
}

using HugeDevice = Device;

TEST_F(HugeDevice, AMessageOfOver2GibArrives) {
    constexpr std::size_t block = 64 * mib;
    constexpr std::size_t blocks = 33;
    Buffer buffer(device, block * blocks);
    constexpr int count = block * blocks / 8;
    if (rank() == 0) {
        for (std::size_t i = 0; i < blocks; ++i) {
            buffer.fill(i * block, block, i);
        }
        MPI_Send(buffer.data(), count, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    } else if (rank() == 1) {
        MPI_Recv(buffer.data(), count, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (std::size_t i = 0; i < blocks; ++i) {
            EXPECT_EQ(buffer.check(i * block, block, i), std::nullopt);
        }
    }
}

class Counted : public Device {
  protected:
    void SetUp() override {
        ASSERT_NE(cuda::find("standin_counts"), nullptr) << "this is not the stand-in driver";
    }
    static StandinCounts counts() {
        return reinterpret_cast<decltype(&standin_counts)>(cuda::find("standin_counts"))();
    }
    static void reset() {
        reinterpret_cast<decltype(&standin_reset)>(cuda::find("standin_reset"))();
    }

    /// Sends from device to device, with the receive posted first, and returns the driver's counts.
    static StandinCounts count(std::size_t size, MPI_Datatype type, int elements) {
        const Buffer buffer(device, size);
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank() == 1) {
            MPI_Irecv(buffer.data(), elements, type, 0, 0, MPI_COMM_WORLD, &request);
        }
        reset();
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank() == 0) {
            MPI_Isend(buffer.data(), elements, type, 1, 0, MPI_COMM_WORLD, &request);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        return counts();
    }
};

TEST_F(Counted, ALargeMessageOverlapsItsStagesInPinnedChunksWithoutWaiting) {
    constexpr std::size_t size = 32 * mib;
    const std::size_t chunk = parameter("pipeline_chunk_size");
    const std::size_t depth = parameter("pipeline_depth");
    Buffer buffer(device, size);
    buffer.fill(0, size, rank());
    reset();
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank() == 0) {
        MPI_Isend(buffer.data(), size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
        receive(nullptr, 0, 1, 1);
        EXPECT_LT(counts().copies_to_host, size / chunk)
            << "the last copy was issued before the receiver's first";
    } else {
        MPI_Irecv(buffer.data(), size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
        for (int complete = 0; counts().copies_to_device == 0;) {
            MPI_Request_get_status(request, &complete, MPI_STATUS_IGNORE);
        }
        send(nullptr, 0, 0, 1);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    const StandinCounts seen = counts();
    std::printf("rank %d: %lu copies, at most %lu in flight, %lu waits, %lu bytes unpinned\n",
                rank(), seen.copies_to_host + seen.copies_to_device, seen.most_in_flight,
                seen.waits, seen.unpinned_bytes);
    EXPECT_EQ(rank() == 0 ? seen.copies_to_host : seen.copies_to_device, size / chunk);
    EXPECT_EQ(seen.largest_copy, chunk);
    EXPECT_TRUE(rank() == 0 ? seen.most_in_flight == depth : seen.most_in_flight <= depth);
    EXPECT_EQ(seen.unpinned_bytes, 0U);
    EXPECT_EQ(seen.waits, 0U);
    EXPECT_LE(read_variable("bounce_peak"), depth * chunk);
    EXPECT_EQ(buffer.check(0, size, 0), std::nullopt);
}

TEST_F(Counted, EagerAndStridedMessagesGoThroughPinnedFragments) {
    for (const int size : {8, 5000}) {
        const StandinCounts eager = count(size, MPI_BYTE, size);
        EXPECT_EQ(eager.copies_to_host + eager.copies_to_device, 1U);
        EXPECT_EQ(eager.unpinned_bytes, 0U);
    }
    MPI_Datatype rows = MPI_DATATYPE_NULL;
    MPI_Type_vector(100, 1000, 2000, MPI_BYTE, &rows);
    MPI_Type_commit(&rows);
    const StandinCounts strided = count(200'000, rows, 1);
    MPI_Type_free(&rows);
    EXPECT_GE(strided.copies_to_host + strided.copies_to_device, 1U);
    EXPECT_EQ(strided.unpinned_bytes, 0U);
    EXPECT_EQ(strided.contexts, 1U) << "only the program's own";
}

using Unpinned = Counted;

TEST_F(Unpinned, DeviceMessagesStillArrive) {
    EXPECT_EQ(count(mib, MPI_BYTE, mib).unpinned_bytes, mib);
    check_message(device, device, 3 * mib);
    check_message(device, device, 100);
}

}  // namespace
}  // namespace vrdma::test
