// Each blocking call leaves its core alone while it waits for a late rank.
#include <ctime>
#include <functional>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

using namespace std::chrono_literals;

double processor_seconds() {
    return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

/// Rank 1 makes its call late. A rank that spins would use all of its wait.
void expect_sleep(const char* name, const std::function<void()>& early,
                  const std::function<void()>& late) {
    // The first call connects, which takes an emulated guest long.
    for (const auto delay : {0ms, lane() == "verbs" ? 1000ms : 100ms}) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank() == 1) {
            std::this_thread::sleep_for(delay);
            late();
            continue;
        }
        const double start = processor_seconds();
        early();
        if (delay > 0ms) {
            EXPECT_LT(processor_seconds() - start, std::chrono::duration<double>(delay).count() / 4)
                << name;
        }
    }
}

TEST(Waits, ForAMessageSleep) {
    int word = 0;
    int index = 0;
    int count = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Message message = MPI_MESSAGE_NULL;
    const auto sends = [&] { send(&word, sizeof word, 0); };
    const auto receives = [&] { receive(&word, sizeof word, 1 - rank()); };
    const auto post = [&] {
        MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &request);
        return &request;
    };
    expect_sleep("MPI_Recv", receives, sends);
    expect_sleep(
        "MPI_Ssend", [&] { MPI_Ssend(&word, 1, MPI_INT, 1, 0, MPI_COMM_WORLD); }, receives);
    expect_sleep(
        "MPI_Wait", [&] { MPI_Wait(post(), MPI_STATUS_IGNORE); }, sends);
    expect_sleep(
        "MPI_Waitall", [&] { MPI_Waitall(1, post(), MPI_STATUSES_IGNORE); }, sends);
    expect_sleep(
        "MPI_Waitany", [&] { MPI_Waitany(1, post(), &index, MPI_STATUS_IGNORE); }, sends);
    expect_sleep(
        "MPI_Waitsome", [&] { MPI_Waitsome(1, post(), &count, &index, MPI_STATUSES_IGNORE); },
        sends);
    expect_sleep(
        "MPI_Mprobe",
        [&] {
            MPI_Mprobe(1, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(&word, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        },
        sends);
}

TEST(Waits, InCollectivesAndWindowsSleep) {
    int word = 0;
    const auto sum = [&] {
        MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    };
    expect_sleep("MPI_Allreduce", sum, sum);

    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    const auto fence = [&] { MPI_Win_fence(0, window); };
    expect_sleep("MPI_Win_fence", fence, fence);
    MPI_Win_free(&window);
}

TEST(Waits, WakeTheBackgroundThreadAtMostFourTimesASecond) {
    const auto wake_ups = [] {
        return std::stoi(thread_status("vrdma-progress", "voluntary_ctxt_switches"));
    };
    int word = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    const int before = wake_ups();
    if (rank() == 1) {
        std::this_thread::sleep_for(1s);
        send(&word, sizeof word, 0);
        return;
    }
    receive(&word, sizeof word, 1);
    EXPECT_LE(wake_ups() - before, 4 + 6)
        << "its pauses take six steps to grow to their full length";
}

}  // namespace
}  // namespace vrdma::test
