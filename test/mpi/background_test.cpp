// What goes on while the program is outside MPI. Reading a counter makes no progress.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

std::uint64_t bytes_received() {
    std::uint64_t bytes = 0;
    for (const std::string path :
         {"direct", "staged", "pushed", lane() == "verbs" ? "gdr" : "ipc"}) {
        bytes += read_variable(lane() + '_' + path + "_bytes");
    }
    return bytes;
}

}  // namespace

std::string thread_status(const std::string& thread, const std::string& field) {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::ifstream status(task.path() / "status");
        std::string line;
        const bool is_ours = std::getline(status, line) && line.ends_with(thread);
        while (is_ours && std::getline(status, line)) {
            if (line.starts_with(field + ':')) {
                return line.substr(field.size() + 1);
            }
        }
    }
    return "";
}

void check_overlap(Place place, bool has_gaps) {
    constexpr std::size_t size = 3 * mib;
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_vector(2, size / 2, has_gaps ? size : size / 2, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    Buffer from(place, 2 * size);
    const Buffer to(place, 2 * size);
    from.fill(0, from.size(), rank());
    const std::uint64_t before = bytes_received();
    std::array<MPI_Request, 2> requests{};
    MPI_Irecv(to.data(), 1, type, rank() ^ 1, 0, MPI_COMM_WORLD, requests.data());
    MPI_Isend(from.data(), 1, type, rank() ^ 1, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Type_free(&type);
    // A child of a rank whose thread is at work has no thread, and must not miss it.
    const pid_t child = fork();
    if (child == 0) {
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(comes_about([&] { return bytes_received() == before + size; }));
    MPI_Waitall(2, requests.data(), MPI_STATUSES_IGNORE);
    EXPECT_EQ(to.check(0, has_gaps ? size / 2 : size, rank() ^ 1), std::nullopt);
}

namespace {

TEST(Background, AnExchangeEndsWhileBothRanksCompute) {
    if (under_own_pml()) {  // ob1 matches only inside MPI
        check_overlap(host, false);
        check_overlap(host, true);
    }
}

TEST(Background, WhatMpiSendHasReturnedFromArrivesWhileTheSenderComputes) {
    const std::uint64_t count = lane() == "shm" ? 2000 : 200;
    std::vector<std::byte> data(200);  // which ob1 too sends with no request
    const std::uint64_t before = read_variable(lane() + "_messages");
    for (std::uint64_t i = 0; i < count && rank() == 0; ++i) {
        send(data.data(), data.size(), 1);
    }
    if (rank() == 0) {
        EXPECT_TRUE(
            comes_about([&] { return read_variable(lane() + "_messages") >= before + count; }));
    } else if (rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        for (std::uint64_t i = 0; i < count; ++i) {
            receive(data.data(), data.size(), 0);
        }
    }
}

TEST(Background, APassiveTargetIsServedWhileItComputes) {
    std::array<std::int64_t, 2> words{};
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(words.data(), sizeof words, sizeof words[0], MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    constexpr std::int64_t rounds = 20;
    for (std::int64_t round = 0; round < rounds && rank() == 0; ++round) {
        const std::int64_t one = 1;
        std::int64_t old = -1;
        MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        EXPECT_EQ(old, round);
    }
    EXPECT_TRUE(rank() != 1 || comes_about([&] { return std::atomic_ref(words[0]) == rounds; }));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

TEST(Background, TheThreadTakesNoSignalAndSleepsInAnIdleRank) {
    const std::uint64_t blocked =
        std::stoull(thread_status("vrdma-progress", "SigBlk"), nullptr, 16);
    for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGALRM, SIGCHLD, SIGPROF}) {
        EXPECT_NE(blocked >> (signal - 1U) & 1U, 0U) << signal;
    }
    const auto wakings = [] {
        return std::stoull(thread_status("vrdma-progress", "voluntary_ctxt_switches"));
    };
    EXPECT_TRUE(comes_about([&] {
        const std::uint64_t before = wakings();
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        return wakings() <= before + 1;
    }));
}

TEST(Background, ABufferedSendThatTheThreadHasEndedLeavesRoomForTheNext) {
    Buffer buffer(host, mib);
    std::vector<std::byte> room(mib + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(room.data(), static_cast<int>(room.size()));
    for (int round = 0; round < (lane() == "shm" ? 8 : 2) && under_own_pml(); ++round) {
        if (rank() == 0) {
            MPI_Bsend(buffer.data(), mib, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
            std::this_thread::sleep_for(std::chrono::milliseconds(lane() == "shm" ? 20 : 1000));
            send(nullptr, 0, 1);
            receive(nullptr, 0, 1);  // which is taken with no progress call
        } else if (rank() == 1) {
            receive(buffer.data(), mib, 0);
            receive(nullptr, 0, 0);
            send(nullptr, 0, 0);
        }
    }
    void* detached = nullptr;
    int size = 0;
    MPI_Buffer_detach(static_cast<void*>(&detached), &size);
}

TEST(Background, AProgramMayTrackWritesWithItsOwnFaultHandler) {
    if (!under_own_pml()) {
        return;
    }
    constexpr std::size_t size = 64 * kib;
    const Buffer page(host, size);
    static std::byte* tracked = nullptr;
    static std::atomic<int> faults = 0;
    tracked = page.data();
    struct sigaction tracking {};
    struct sigaction before {};
    tracking.sa_handler = [](int) {
        ++faults;
        mprotect(tracked, size, PROT_READ | PROT_WRITE);
    };
    sigaction(SIGSEGV, &tracking, &before);
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank() == 1) {
        mprotect(tracked, size, PROT_READ);
        MPI_Irecv(tracked, 4, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
        EXPECT_TRUE(comes_about([] { return faults > 0; }));
    } else if (rank() == 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        MPI_Ssend("new", 4, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    sigaction(SIGSEGV, &before, nullptr);
    EXPECT_TRUE(rank() != 1 || std::string(reinterpret_cast<char*>(tracked)) == "new");
}

/// With btl_vrdma_background_progress 0.
TEST(NoBackground, ThereIsNoThread) {
    check_message(host, host, mib);
    EXPECT_EQ(thread_status("vrdma-progress", "SigBlk"), "");
    EXPECT_EQ(read_variable("background_steps"), 0U);
}

TEST(Bursts, LeaveThoughTheCallThatEndsThemSucceedsAtOnce) {
    using Requests = std::array<MPI_Request, 20>;
    static int flag = 0;
    static int index = 0;
    static std::array<int, Requests().size()> indices{};
    const std::array<void (*)(Requests&), 4> endings{
        [](Requests& all) { MPI_Testall(all.size(), all.data(), &flag, MPI_STATUSES_IGNORE); },
        [](Requests& all) { MPI_Test(all.data(), &flag, MPI_STATUS_IGNORE); },
        [](Requests& all) { MPI_Waitany(all.size(), all.data(), &index, MPI_STATUS_IGNORE); },
        [](Requests& all) {
            MPI_Testsome(all.size(), all.data(), &index, indices.data(), MPI_STATUSES_IGNORE);
        }};
    const auto sends = [] { return read_variable("rail0_sends"); };
    for (int round = 0; round < 200; ++round) {
        MPI_Barrier(MPI_COMM_WORLD);
    }  // which earn the ranks a connection
    for (const auto& ending : endings) {
        int ended_by_call = 0;  // and not by the background thread, which may come first
        for (int round = 0; round < 8; ++round) {
            MPI_Barrier(MPI_COMM_WORLD);
            Requests requests{};
            for (MPI_Request& request : requests) {
                rank() == 0 ? MPI_Isend(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request)
                            : MPI_Irecv(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
            }
            const auto steps = read_variable("background_steps");
            const auto before = sends();
            ending(requests);
            ended_by_call += sends() > before && read_variable("background_steps") == steps ? 1 : 0;
            MPI_Waitall(requests.size(), requests.data(), MPI_STATUSES_IGNORE);
        }
        EXPECT_TRUE(rank() != 0 || ended_by_call > 2)
            << &ending - endings.data() << ": " << ended_by_call;
    }
}

}  // namespace
}  // namespace vrdma::test
