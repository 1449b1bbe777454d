// Host buffers.
#include <chrono>
#include <csignal>
#include <numeric>
#include <thread>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

using namespace std::chrono_literals;

TEST(Host, EveryByteArrivesAroundEachThreshold) {
    for (const std::size_t size : sizes_around_thresholds()) {
        check_message(host, host, size);
    }
}

TEST(Host, SynchronousAndBufferedSendsArrive) {
    for (const std::size_t size : {0UL, 1UL, 5000UL, parameter("eager_limit") + 1}) {
        check_message(host, host, size, MPI_Ssend);
    }
    check_buffered(host, host);
}

TEST(Host, NonContiguousMessagesArrive) {
    check_strided(host, host, true, true);
    check_strided(host, host, true, false);
    check_strided(host, host, false, true);
}

TEST(Host, SsendCompletesOnlyOnceMatched) {
    for (const std::size_t size : {0UL, 8UL, 100 * kib}) {
        const Buffer buffer(host, size);
        if (rank() == 0) {
            MPI_Request request = MPI_REQUEST_NULL;
            MPI_Issend(buffer.data(), static_cast<int>(size), MPI_BYTE, 1, 0, MPI_COMM_WORLD,
                       &request);
            receive(nullptr, 0, 1, 1);  // it has arrived, and any answer to it is here too
            int complete = 0;
            MPI_Test(&request, &complete, MPI_STATUS_IGNORE);
            EXPECT_EQ(complete, 0);
            send(nullptr, 0, 1, 1);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else if (rank() == 1) {
            MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            send(nullptr, 0, 0, 1);
            receive(nullptr, 0, 0, 1);
            receive(buffer.data(), size, 0);
        }
    }
}

TEST(Host, ASlowReceiverSlowsTheSenderAndLosesNothing) {
    constexpr std::uint64_t count = 1500;  // more than a ring or a window holds
    const std::size_t size = std::min(2000UL, parameter("eager_limit") / 2);
    Buffer buffer(host, size);
    const unsigned long backlogged = read_variable("backlogged");
    if (rank() == 1) {
        std::this_thread::sleep_for(1s);
    }
    for (std::uint64_t i = 0; i < count; ++i) {
        buffer.fill(0, size, rank() == 0 ? i : 0);
        pass(buffer.data(), size);
        ASSERT_TRUE(rank() > 1 || !buffer.check(0, size, i)) << "message " << i;
    }
    // The receiver's background thread may have taken them all in.
    EXPECT_TRUE(rank() != 0 || read_variable("backlogged") > backlogged ||
                parameter("background_progress") != 0);
}

TEST(Host, EveryRankReachesEveryRankAtOnce) {
    check_all_to_all(host, host, 12, 200 * kib);
}

TEST(Host, CollectivesGiveTheRightAnswer) {
    constexpr int count = 20'000;
    std::vector<int> all(static_cast<std::size_t>(count) * ranks());
    std::vector<int> mine(count);
    std::iota(mine.begin(), mine.end(), rank() * count);
    MPI_Allgather(mine.data(), count, MPI_INT, all.data(), count, MPI_INT, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, all.data(), count * ranks(), MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count * ranks(); ++i) {
        ASSERT_EQ(all[i], i * ranks());
    }
    // Rank r sends r * count + i to everyone, in long blocks and then in short ones.
    for (const int block : {count, 1}) {
        for (int i = 0; i < block * ranks(); ++i) {
            all[i] = rank() * block + i % block;
        }
        std::vector<int> found(all.size());
        MPI_Alltoall(all.data(), block, MPI_INT, found.data(), block, MPI_INT, MPI_COMM_WORLD);
        MPI_Bcast(found.data(), block * ranks(), MPI_INT, ranks() - 1, MPI_COMM_WORLD);
        for (int i = 0; i < block * ranks(); ++i) {
            ASSERT_EQ(found[i], i);
        }
    }
}

// Each suite below holds in one set-up only, and test/run names it there.

/// Sends one message, and returns how many of its bytes went the named way.
unsigned long bytes_moved(const std::string& way, std::size_t size) {
    unsigned long moved = -read_variable(lane() + way);
    check_message(Place::host, Place::host, size);
    moved += read_variable(lane() + way);
    MPI_Allreduce(MPI_IN_PLACE, &moved, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
    return moved;
}

TEST(Direct, ALargeMessageTakesOneCopy) {
    EXPECT_EQ(bytes_moved("_direct_bytes", 9 * mib), 9 * mib);
}

TEST(Staged, ALargeMessageGoesThroughBounceBuffersOrTheRing) {
    const bool pushed = under_own_pml() && lane() == "shm";
    EXPECT_EQ(bytes_moved(pushed ? "_pushed_bytes" : "_staged_bytes", 64 * mib), 64 * mib);
}

TEST(Killed, EveryRankEndsBySigkillInMidJob) {
    check_all_to_all(host, host, 6, mib);
    MPI_Barrier(MPI_COMM_WORLD);
    ASSERT_EQ(raise(SIGKILL), 0);
}

}  // namespace
}  // namespace vrdma::test
