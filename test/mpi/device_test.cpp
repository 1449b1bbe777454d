// Device buffers, whichever path they take, and the pipeline by the stand-in driver's counts.
#include <algorithm>
#include <thread>

#include "mpi/gpu.hpp"

namespace vrdma::test {
namespace {

constexpr std::array pairings{std::pair(device, device), std::pair(device, Place::host),
                              std::pair(Place::host, device)};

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

TEST_F(Device, AShortReceiveIsAnErrorAndIsNotOverrun) {
    for (const auto& [from, to] : pairings) {
        check_truncation(from, to);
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

/// Whether every `stride`th word of the buffer is made of that byte.
bool words_are(const Buffer& buffer, std::size_t stride, std::uint8_t value) {
    std::vector<std::uint64_t> found(buffer.size() / 8);
    buffer.read(0, std::as_writable_bytes(std::span(found)));
    for (std::size_t i = 0; i < found.size(); i += stride) {
        if (found[i] != value * 0x0101010101010101U) {
            return false;
        }
    }
    return true;
}

/// Each rank's kernel fills its buffer late, and rank 0's must be what ends up in rank 1's.
void check_after_kernel(std::size_t size, int stride, Send send) {
    Buffer buffer(device, size);
    MPI_Datatype words = MPI_DATATYPE_NULL;
    MPI_Type_vector(static_cast<int>(size / 8) / stride, 1, stride, MPI_UINT64_T, &words);
    MPI_Type_commit(&words);
    Gate gate;
    for (const std::uint8_t value : {5, 7}) {  // the second time, all is registered and opened
        gate.close();
        cuda::call("cuMemsetD8Async", buffer.data(), static_cast<unsigned char>(value + rank()),
                   size, nullptr);
        const std::jthread timer([&gate, delay = std::chrono::milliseconds(rank() == 0 ? 40 : 10)] {
            std::this_thread::sleep_for(delay);
            gate.open();
        });
        if (rank() == 0) {
            send(buffer.data(), 1, words, 1, 0, MPI_COMM_WORLD);
        } else if (rank() == 1) {
            MPI_Recv(buffer.data(), 1, words, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            EXPECT_TRUE(words_are(buffer, stride, value)) << size << " bytes, stride " << stride;
        }
    }
    MPI_Type_free(&words);
}

TEST_F(Device, ASendSeesTheKernelThatWasLaunchedBeforeIt) {
    // On a second GPU, Open MPI's own copies would not wait.
    for (const int gpu : {0, cuda::gpu_count() - 1}) {
        cuda::select_gpu(gpu);
        for (const std::size_t size : {96UL, 256 * kib}) {
            check_after_kernel(size, 1, MPI_Send);
            check_after_kernel(size, 2, MPI_Send);
            check_after_kernel(size, 1, MPI_Ssend);
        }
    }
}

TEST_F(Device, AKernelThatIsLaunchedAfterASendDoesNotHoldItUp) {
    Buffer buffer(device, 3 * mib);
    Gate gate;
    check_pass(buffer, 0,
               buffer.size());  // the driver may wait for kernels when it first maps memory
    buffer.fill(0, buffer.size(), rank());
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank() == 0) {
        MPI_Isend(buffer.data(), 3 * mib, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
        gate.close();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank() == 1) {
        MPI_Irecv(buffer.data(), 3 * mib, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    }
    int complete = 0;
    for (const double start = MPI_Wtime(); complete == 0 && MPI_Wtime() < start + 60;) {
        MPI_Test(&request, &complete, MPI_STATUS_IGNORE);
    }
    gate.open();
    ASSERT_EQ(complete, 1);
    EXPECT_TRUE(rank() > 1 || !buffer.check(0, buffer.size(), 0));
}

TEST_F(Device, CollectivesWork) {
    constexpr std::size_t share = 40 * kib;
    Buffer mine(device, share);
    Buffer all(device, share * ranks());
    mine.fill(0, share, rank());
    MPI_Allgather(mine.data(), share, MPI_BYTE, all.data(), share, MPI_BYTE, MPI_COMM_WORLD);
    MPI_Bcast(mine.data(), share, MPI_BYTE, 0, MPI_COMM_WORLD);
    EXPECT_EQ(mine.check(0, share, 0), std::nullopt);
    for (int other = 0; other < ranks(); ++other) {
        EXPECT_EQ(all.check(other * share, share, other), std::nullopt);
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

class CountedStaging : public Counted {
  protected:
    /// Sends from device to device, with the receive posted first, and returns the driver's counts.
    static StandinCounts count(std::size_t size, MPI_Datatype type, int elements) {
        const Buffer buffer(device, size);
        pass(buffer.data(), 1);  // which sets up all that a context needs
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

TEST_F(CountedStaging, ALargeMessageOverlapsItsStagesInPinnedChunksWithoutWaiting) {
    constexpr std::size_t size = 32 * mib;
    const std::size_t chunk = parameter("pipeline_chunk_size");
    const std::size_t depth = parameter("pipeline_depth");
    Buffer buffer(device, size);
    pass(buffer.data(), 1);
    buffer.fill(0, size, rank());
    reset();
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank() == 0) {
        await_copies((depth + 1) / 2);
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
    EXPECT_TRUE(seen.most_in_flight <= depth && (rank() != 0 || 2 * seen.most_in_flight >= depth));
    EXPECT_EQ(seen.unpinned_bytes, 0U);
    EXPECT_EQ(seen.waits, 0U);
    EXPECT_LE(read_variable("bounce_peak"), depth * chunk);
    EXPECT_EQ(buffer.check(0, size, 0), std::nullopt);
}

TEST_F(CountedStaging, AShortMessageTakesOneCopyASideThroughPinnedFragments) {
    for (const int size : {8, 5000}) {
        const StandinCounts eager = count(size, MPI_BYTE, size);
        EXPECT_EQ(eager.copies_to_host + eager.copies_to_device, 1U);
        EXPECT_EQ(eager.unpinned_bytes, 0U);
    }
    EXPECT_EQ(counts().contexts, 1U) << "only the program's own";
}

using CountedHost = Counted;

TEST_F(CountedHost, ABufferThatHasBeenSeenCostsNoDriverCall) {
    const Buffer mapped(host, mib);
    const std::vector<std::byte> on_heap(100);
    std::array<std::byte, 100> on_stack{};
    const auto use_all = [&] {
        for (const std::byte* data :
             {static_cast<const std::byte*>(mapped.data()), on_heap.data()}) {
            MPI_Sendrecv(data, 64, MPI_BYTE, rank() ^ 1, 0, on_stack.data(), 64, MPI_BYTE,
                         rank() ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Allreduce(data, on_stack.data(), 8, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        }
    };
    use_all();
    reset();
    for (int round = 0; round < 100; ++round) {
        use_all();
    }
    EXPECT_EQ(counts().calls, 0U);
}

TEST_F(CountedHost, ManagedMemoryAtTheAddressOfAFormerHostBufferIsTheDevices) {
    constexpr std::size_t size = 3 * mib;
    bool has_met_again = false;
    for (int round = 0; round < 10; ++round) {
        std::optional<Buffer> buffer(std::in_place, host, size);
        const std::byte* former = buffer->data();
        check_pass(*buffer, 0, 8);
        buffer.reset();
        buffer.emplace(device, size, bench::Allocator::managed);
        has_met_again = has_met_again || buffer->data() == former;
        reset();
        pass(buffer->data(), 8);
        EXPECT_GT(counts().events, 0U) << "it waits for the kernels before it";
    }
    EXPECT_TRUE(has_met_again);
}

using Unpinned = CountedStaging;

TEST_F(Unpinned, DeviceMessagesStillArrive) {
    EXPECT_EQ(count(mib, MPI_BYTE, mib).unpinned_bytes, mib);
    check_message(device, device, 3 * mib);
    check_message(device, device, 100);
}

}  // namespace
}  // namespace vrdma::test
