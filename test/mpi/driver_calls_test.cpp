// How many calls to the driver a device message takes, by the stand-in's count.
#include <algorithm>

#include "mpi/gpu.hpp"

namespace vrdma::test {
namespace {

class CountedCalls : public Counted {
  protected:
    struct Cost {
        std::uint64_t calls;
        std::uint64_t events;
        std::uint64_t messages;
    };

    /// The median of several, as now and then a rank also looks for memory that has been freed.
    static Cost cost_of(const Buffer& buffer, bool is_received_late) {
        const int size = static_cast<int>(buffer.size());
        std::vector<Cost> costs;
        for (int round = 0; round < 15; ++round) {
            MPI_Request request = MPI_REQUEST_NULL;
            reset();
            if (rank() == 1 && !is_received_late) {
                MPI_Irecv(buffer.data(), size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
            }
            MPI_Barrier(MPI_COMM_WORLD);
            const std::uint64_t before = read_variable(lane() + "_messages");
            if (rank() == 0) {
                send(buffer.data(), size, 1);
            } else if (is_received_late) {
                MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                receive(buffer.data(), size, 0);
            }
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            costs.push_back(
                {counts().calls, counts().events, read_variable(lane() + "_messages") - before});
        }
        std::ranges::sort(costs, {}, &Cost::calls);
        std::printf("rank %d: %d bytes take %lu calls\n", rank(), size, costs[7].calls);
        return costs[7];
    }
};

TEST_F(CountedCalls, AShortMessageTakesAtMostEightAndOneWaitASide) {
    const Buffer buffer(device, 8);
    for (const bool is_received_late : {false, true}) {
        const Cost cost = cost_of(buffer, is_received_late);
        EXPECT_LE(cost.calls, 8U);
        // A receive that comes first has waited for its kernels before its message arrives.
        EXPECT_EQ(cost.events, rank() == 1 && !is_received_late ? 2U : 1U);
    }
}

using CountedIpc = CountedCalls;

TEST_F(CountedIpc, ALongMessageFromAnOpenAllocationTakesAtMostTenAndNoInquiry) {
    const Buffer buffer(device, mib);
    for (const bool is_received_late : {false, true}) {
        const Cost cost = cost_of(buffer, is_received_late);
        EXPECT_LE(cost.calls, 10U);
        EXPECT_EQ(cost.messages, 1U) << "an RTS one way, and a FIN the other";
    }
}

TEST_F(CountedIpc, MemoryFromAPoolGoesInChunksOf4Mib) {
    Buffer buffer(device, 16 * mib, bench::Allocator::pool);
    check_pass(buffer, 0, buffer.size());
    reset();
    pass(buffer.data(), buffer.size());
    EXPECT_EQ(counts().copies_to_device, 4U);
    EXPECT_EQ(counts().bytes_between_devices, buffer.size());
}

}  // namespace
}  // namespace vrdma::test
