// One-sided communication. Each rank works on the window of the rank half-way round, which across
// two nodes is on the other.
#include <chrono>
#include <numeric>
#include <set>
#include <thread>

#include "mpi/window.hpp"

namespace vrdma::test {
namespace {

const auto host_flavours = testing::Values(Flavour::created, Flavour::allocated, Flavour::dynamic);
INSTANTIATE_TEST_SUITE_P(Host, Window, host_flavours, flavour_name);
INSTANTIATE_TEST_SUITE_P(Device, Window, testing::Values(Flavour::device), flavour_name);

TEST_P(Window, MovesDataBetweenFences) {
    put_and_get([&](auto work) {
        MPI_Win_fence(0, window);
        work();
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    });
}

TEST_P(Window, MovesDataFromPostAndStartToCompleteAndWait) {
    std::array<MPI_Group, 3> groups{};
    const std::array members{origin(), target()};
    MPI_Comm_group(MPI_COMM_WORLD, &groups[2]);
    for (const int i : {0, 1}) {
        MPI_Group_incl(groups[2], 1, &members[i], &groups[i]);
    }
    put_and_get([&](auto work) {
        MPI_Win_post(groups[0], 0, window);
        MPI_Win_start(groups[1], 0, window);
        work();
        MPI_Win_complete(window);
        MPI_Win_wait(window);
    });
    for (MPI_Group& group : groups) {
        MPI_Group_free(&group);
    }
}

TEST_P(Window, MovesDataUnderLocks) {
    for (const int kind : {MPI_LOCK_EXCLUSIVE, MPI_LOCK_SHARED}) {
        put_and_get([&](auto work) {
            MPI_Win_lock(kind, target(), 0, window);
            work();
            MPI_Win_unlock(target(), window);
            MPI_Barrier(MPI_COMM_WORLD);
        });
    }
}

TEST_P(Window, ACounterThatAllRanksHitAtOnceLosesNoUpdate) {
    const int owner = ranks() - 1;
    // Open MPI's own component changes a rank's own window with the CPU, wherever that lies.
    const bool takes_part = rank() != owner || !under_osc_rdma();
    constexpr int hits = 30;
    std::vector<std::int64_t> seen(static_cast<std::size_t>(hits) * ranks(), -1);
    MPI_Win_lock_all(0, window);
    for (int i = 0; takes_part && i < hits; ++i) {
        seen[rank() * hits + i] = fetch_and_add(owner, 0, 1);
        for (std::int64_t guess = -1, old = 0; old != guess;) {
            guess = old;
            const std::int64_t next = guess + 1;
            MPI_Compare_and_swap(&next, &guess, &old, MPI_INT64_T, owner, at(owner, 8), window);
            MPI_Win_flush(owner, window);
        }
    }
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, seen.data(), hits, MPI_INT64_T, MPI_COMM_WORLD);
    std::erase(seen, -1);
    EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), seen.size());
    for (const std::size_t offset : {0, 8}) {
        if (rank() == 0) {
            EXPECT_EQ(fetch_and_add(owner, offset, 0), std::ssize(seen)) << "at offset " << offset;
        }
    }
    MPI_Win_unlock_all(window);
}

TEST_P(Window, AccumulatesWhatNoDeviceHasAnOperationFor) {
    const std::array<std::int32_t, 2> integers{5, rank() + 7};
    const std::int64_t large = 1000;
    const double real = 0.25;
    struct {
        std::array<std::int32_t, 2> integers;
        std::int64_t large;
        double real;
    } found{};
    MPI_Win_lock(MPI_LOCK_SHARED, target(), 0, window);
    for (int i = 0; i < 2; ++i) {
        MPI_Accumulate(integers.data(), 2, MPI_INT32_T, target(), at(target(), 0), 2, MPI_INT32_T,
                       MPI_SUM, window);
        MPI_Accumulate(&large, 1, MPI_INT64_T, target(), at(target(), 8), 1, MPI_INT64_T, MPI_MAX,
                       window);
        MPI_Accumulate(&real, 1, MPI_DOUBLE, target(), at(target(), 16), 1, MPI_DOUBLE, MPI_SUM,
                       window);
    }
    MPI_Win_flush(target(), window);
    MPI_Get(&found, sizeof found, MPI_BYTE, target(), at(target(), 0), sizeof found, MPI_BYTE,
            window);
    MPI_Win_unlock(target(), window);
    EXPECT_EQ(found.integers, (std::array{10, 2 * rank() + 14}));
    EXPECT_EQ(found.large, large);
    EXPECT_EQ(found.real, 0.5);
}

/// For four ranks on two nodes. Rank 1 has yet to talk to the ranks whose windows it uses.
using Passive = Window;
INSTANTIATE_TEST_SUITE_P(Verbs, Passive, host_flavours, flavour_name);

TEST_P(Passive, NoTargetNeedCallMpi) {
    const auto* flag = reinterpret_cast<volatile std::int64_t*>(base);
    if (rank() >= 2) {
        for (int waits = 0; *flag == 0; ++waits) {
            ASSERT_LT(waits, 6000) << "the origin is stuck";
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } else if (rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));  // for both to leave MPI
        const unsigned long connections = read_variable("connections");
        for (const int owner : {3, 2}) {
            const Buffer block(Place::host, 100 * kib);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window);
            MPI_Put(block.data(), 100 * kib, MPI_BYTE, owner, at(owner, words), 100 * kib, MPI_BYTE,
                    window);
            EXPECT_EQ(fetch_and_add(owner, 8, 5), 0);
            EXPECT_EQ(fetch_and_add(owner, 8, 0), 5);
            fetch_and_add(owner, 0, 1);
            MPI_Win_unlock(owner, window);
        }
        std::printf("%lu connections were first made meanwhile\n",
                    read_variable("connections") - connections);
    }
}

}  // namespace
}  // namespace vrdma::test
