// Host buffers.
#include <sys/mman.h>

#include <chrono>
#include <csignal>
#include <numeric>
#include <thread>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

using namespace std::chrono_literals;

constexpr Place host = Place::host;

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
    constexpr std::size_t size = 2000;
    Buffer buffer(host, size);
    const unsigned long backlogged = read_variable("backlogged");
    if (rank() == 1) {
        std::this_thread::sleep_for(1s);
    }
    for (std::uint64_t i = 0; i < 1000; ++i) {
        buffer.fill(0, size, rank() == 0 ? i : 0);
        pass(buffer.data(), size);
        ASSERT_TRUE(rank() > 1 || !buffer.check(0, size, i)) << "message " << i;
    }
    EXPECT_TRUE(rank() != 0 || read_variable("backlogged") > backlogged);
}

TEST(Host, ReadOnlyMemoryCanBeSent) {
    Buffer buffer(host, mib);
    if (rank() == 0) {
        buffer.fill(0, mib, 1);
        ASSERT_EQ(mprotect(buffer.data(), mib, PROT_READ), 0);
    }
    pass(buffer.data(), mib);
    EXPECT_TRUE(rank() > 1 || !buffer.check(0, mib, 1));
}

TEST(Host, NewMemoryAtAnOldAddressIsNotTakenForTheOld) {
    Buffer buffer(host, 256 * kib);
    for (std::uint64_t round = 1; round <= 4; ++round) {
        ASSERT_EQ(munmap(buffer.data(), buffer.size()), 0);
        ASSERT_EQ(mmap(buffer.data(), buffer.size(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                  buffer.data());
        buffer.fill(0, buffer.size(), rank() == 0 ? round : 0);
        pass(buffer.data(), buffer.size());
        EXPECT_TRUE(rank() > 1 || !buffer.check(0, buffer.size(), round));
    }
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

TEST(Direct, ABufferIsRegisteredOnceHoweverOftenItIsUsed) {
    const Buffer buffer(host, 100 * kib);
    const unsigned long before = read_variable("registrations");
    for (int i = 0; i < 10; ++i) {
        pass(buffer.data(), buffer.size());
    }
    EXPECT_EQ(read_variable("registrations") - before, lane() == "verbs" && rank() < 2 ? 1U : 0U);
}

TEST(Staged, ALargeMessageGoesThroughBounceBuffers) {
    EXPECT_EQ(bytes_moved("_staged_bytes", 16 * mib), 16 * mib);
}

TEST(Huge, AHostMessageOfOver4GibArrives) {
    constexpr std::size_t size = 4100 * mib;
    Buffer buffer(host, size);
    if (rank() == 0) {
        buffer.fill(0, size, 1);
        MPI_Send(buffer.data(), size / 8, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    } else if (rank() == 1) {
        MPI_Recv(buffer.data(), size / 8, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        EXPECT_EQ(buffer.check(0, size, 1), std::nullopt);
    }
}

/// Runs the shell line VRDMA_TEST_CUT on rank 0 while messages are under way.
TEST(Cut, MessagesOutliveALinkThatGoesDown) {
    for (int round = 0; round < 6; ++round) {
        if (round == 2 && rank() == 0) {
            // NOLINTNEXTLINE(cert-env33-c): the test's own line
            ASSERT_EQ(std::system(std::getenv("VRDMA_TEST_CUT")), 0);
        }
        check_all_to_all(host, host, 12, 100 * kib);
    }
    EXPECT_GE(read_variable("connections"), 2U);
}

TEST(Killed, EveryRankEndsBySigkillInMidJob) {
    check_all_to_all(host, host, 6, mib);
    MPI_Barrier(MPI_COMM_WORLD);
    ASSERT_EQ(raise(SIGKILL), 0);
}

}  // namespace
}  // namespace vrdma::test
