// MPI_THREAD_MULTIPLE, which VRDMA_TEST_THREADS has main() ask for.
#include <thread>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

constexpr int threads = 4;

template <typename Work>
void in_each_thread(Work work) {
    int level = 0;
    MPI_Query_thread(&level);
    ASSERT_EQ(level, MPI_THREAD_MULTIPLE);
    std::vector<std::jthread> running(threads);
    for (int thread = 0; thread < threads; ++thread) {
        running[thread] = std::jthread(work, thread);
    }
}

TEST(Threads, EachExchangesItsOwnMessagesInOrder) {
    in_each_thread([](int thread) {
        Buffer out(Place::host, 200 * kib);
        const Buffer in(Place::host, out.size());
        for (int i = 0; i < 60; ++i) {
            const int size = static_cast<int>(out.size()) >> (i % 15);
            const int to = (rank() + i) % ranks();
            const int from = (rank() + ranks() - i % ranks()) % ranks();
            out.fill(0, size, (rank() * threads + thread) * 100 + i);
            MPI_Sendrecv(out.data(), size, MPI_BYTE, to, thread, in.data(), size, MPI_BYTE, from,
                         thread, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            EXPECT_EQ(in.check(0, size, (from * threads + thread) * 100 + i), std::nullopt);
        }
    });
}

TEST(Threads, EachMessageGoesToOneOfThoseThatProbeForIt) {
    constexpr int each = 50;
    std::atomic<int> sum = 0;
    in_each_thread([&](int thread) {
        for (int i = 0, number = 0; i < each; ++i) {
            MPI_Send(&(number = thread * each + i), 1, MPI_INT, (rank() + 1) % ranks(), 9,
                     MPI_COMM_WORLD);
            MPI_Message message = MPI_MESSAGE_NULL;
            MPI_Mprobe(MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(&number, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
            sum += number;
        }
    });
    EXPECT_EQ(sum, threads * each * (threads * each - 1) / 2);
}

TEST(Threads, AllAddToOneCounter) {
    constexpr int hits = 20;
    std::int64_t counter = 0;
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    in_each_thread([&](int /*thread*/) {
        for (std::int64_t i = 0, one = 1, old = 0; i < hits; ++i) {
            MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
            MPI_Win_flush(0, window);
        }
    });
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    EXPECT_EQ(counter, rank() == 0 ? hits * threads * ranks() : 0);
}

}  // namespace
}  // namespace vrdma::test
