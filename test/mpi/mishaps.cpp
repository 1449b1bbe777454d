// Programs in which a rank ends before the others, or uses memory in a way that must be reported.
//
//   mishaps early | workers | killed | killed-fatal | uninitialised | overrun SIZE | device |
//           mismatch call|root|operation|silent
//
// Each prints "ok" if it gets to its end, or says what is wrong and aborts.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "bench/buffer.hpp"
#include "bench/cuda.hpp"
#include "mpi/program.hpp"

namespace {

using vrdma::bench::Buffer;
using vrdma::bench::Place;
using vrdma::test::rank_in;
using vrdma::test::require;
using Arguments = std::vector<std::string>;

constexpr int long_size = 100'000;
constexpr int row_length = 20;

/// For longer than it takes to notice that a peer has gone.
void poll_for_a_while(MPI_Comm comm, int source) {
    for (const double until = MPI_Wtime() + 2.2; MPI_Wtime() < until; usleep(1000)) {
        int found = 0;
        require(MPI_Iprobe(source, 9, comm, &found, MPI_STATUS_IGNORE) == MPI_SUCCESS && found == 0,
                "a probe finds nothing, with no error");
    }
}

/// Takes long messages from rank 0, and sends it a row of short ones. Its caller then finalizes.
void work(MPI_Comm comm) {
    const Buffer buffer(Place::host, long_size);
    for (int i = 0; i < row_length; ++i) {
        MPI_Recv(buffer.data(), long_size, MPI_BYTE, 0, 0, comm, MPI_STATUS_IGNORE);
    }
    for (int i = 0; i < row_length; ++i) {
        MPI_Send(&i, 1, MPI_INT, 0, 0, comm);
    }
}

/// The other side of work(), which looks at nothing until that rank has had time to end.
void collect_late(MPI_Comm comm, int worker) {
    const Buffer buffer(Place::host, long_size);
    std::array<MPI_Request, row_length> sends{};
    for (MPI_Request& send : sends) {
        MPI_Isend(buffer.data(), long_size, MPI_BYTE, worker, 0, comm, &send);
    }
    MPI_Request spare = MPI_REQUEST_NULL;
    MPI_Irecv(nullptr, 0, MPI_BYTE, worker, 9, comm, &spare);
    sleep(1);
    MPI_Waitall(row_length, sends.data(), MPI_STATUSES_IGNORE);
    poll_for_a_while(comm, worker);
    for (int i = 0; i < row_length; ++i) {
        int word = -1;
        MPI_Recv(&word, 1, MPI_INT, worker, 0, comm, MPI_STATUS_IGNORE);
        require(word == i, "each word arrives");
    }
    MPI_Cancel(&spare);
    MPI_Wait(&spare, MPI_STATUS_IGNORE);
}

#if OMPI_MAJOR_VERSION >= 5
/// For four ranks. A session ends with no barrier, so ranks 1 to 3 leave before rank 0 looks.
void leave_early() {
    MPI_Session session = MPI_SESSION_NULL;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Comm comm = vrdma::test::world_of(session);
    const int rank = rank_in(comm);
    Buffer buffer(Place::host, long_size);
    int word = rank;
    if (rank == 1) {
        work(comm);
    } else if (rank == 2) {
        MPI_Send(&word, 1, MPI_INT, 0, 0, comm);
    } else if (rank == 3) {
        MPI_Request request = MPI_REQUEST_NULL;
        buffer.fill(0, long_size, 3);
        MPI_Isend(buffer.data(), long_size, MPI_BYTE, 0, 0, comm, &request);
        // Under ob1, a rank that finalizes does not wait for a send whose request it has freed.
        std::getenv("OMPI_MCA_pml") == nullptr ? MPI_Request_free(&request)
                                               : MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        collect_late(comm, 1);
        MPI_Recv(&word, 1, MPI_INT, 2, 0, comm, MPI_STATUS_IGNORE);
        MPI_Recv(buffer.data(), long_size, MPI_BYTE, 3, 0, comm, MPI_STATUS_IGNORE);
        require(word == 2 && !buffer.check(0, long_size, 3), "the last messages arrive");
    }
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
}
#else
void leave_early() {
    require(false, "this Open MPI has sessions");
}
#endif

/// A spawned worker ends while its parent still has its messages to read.
void spawn_worker(const Arguments& arguments) {
    MPI_Comm other = MPI_COMM_NULL;
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        work(other);
    } else {
        std::array<char*, 2> mode{const_cast<char*>("workers"), nullptr};
        MPI_Comm_spawn(arguments[0].c_str(), mode.data(), 1, MPI_INFO_NULL, 0, MPI_COMM_SELF,
                       &other, MPI_ERRCODES_IGNORE);
        collect_late(other, 0);
    }
    MPI_Comm_free(&other);
}

/// For three ranks, of which the last is killed. Only the calls that name it fail.
void kill_one(const Arguments& arguments) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    if (arguments[1] == "killed") {
        MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    }
    const int rank = rank_in(comm);
    const Buffer buffer(Place::host, long_size);
    int word = rank;
    int exposed = 0;
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, comm, &window);
    if (arguments[1] == "killed") {
        MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    }
    if (rank == 2) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Ssend(&word, 1, MPI_INT, 1, 0, comm);
        MPI_Send(&word, 1, MPI_INT, 0, 3, comm);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Request wildcard = MPI_REQUEST_NULL;
    MPI_Irecv(nullptr, 0, MPI_BYTE, MPI_ANY_SOURCE, 2, comm, &wildcard);
    if (rank == 0) {
        MPI_Probe(2, 3, comm, MPI_STATUS_IGNORE);
        MPI_Send(&word, 1, MPI_INT, 2, 0, comm);
        MPI_Isend(buffer.data(), long_size, MPI_BYTE, 2, 1, comm, &request);
    } else {
        MPI_Recv(&word, 1, MPI_INT, 2, 0, comm, MPI_STATUS_IGNORE);
        MPI_Irecv(nullptr, 0, MPI_BYTE, 2, 1, comm, &request);
    }
    int result = MPI_SUCCESS;
    for (int done = 0; done == 0 && result == MPI_SUCCESS; usleep(100)) {
        result = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    require(result != MPI_SUCCESS, "a send to it, and a posted receive from it, fail");
    require(MPI_Probe(2, 1, comm, MPI_STATUS_IGNORE) != MPI_SUCCESS, "a probe of it fails");
    require(
        rank == 1 || (MPI_Recv(&word, 1, MPI_INT, 2, 3, comm, MPI_STATUS_IGNORE) == MPI_SUCCESS &&
                      word == 2),
        "what it had sent arrives");
    require(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window) == MPI_SUCCESS &&
                MPI_Win_unlock(0, window) == MPI_SUCCESS,
            "the lock that it held is free");
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    require(MPI_Put(&word, 1, MPI_INT, 2, 0, 1, MPI_INT, window) != MPI_SUCCESS,
            "a put to it fails");
    // In these, rank 0 hears only from rank 1, which must pass the failure on.
    require(MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_SUM, comm) != MPI_SUCCESS &&
                MPI_Barrier(comm) != MPI_SUCCESS,
            "a collective fails on all that are left");
    require(MPI_Ssend(nullptr, 0, MPI_BYTE, 1 - rank, 2, comm) == MPI_SUCCESS &&
                MPI_Wait(&wildcard, MPI_STATUS_IGNORE) == MPI_SUCCESS,
            "the others go on");
    std::puts("ok: survived");
    std::fflush(stdout);
    _exit(0);  // Open MPI cannot finalize without the dead rank
}

/// A memory checker must take all that arrives for initialised, and mind no padding that is sent.
void receive_into_new_memory(const Arguments& /*arguments*/) {
    for (const int size : {8, 5000, 100'000, 100'000, 2'000'000, 2'000'000}) {
        const std::unique_ptr<char, decltype(&std::free)> block(
            static_cast<char*>(std::malloc(size + 1)), &std::free);
        if (rank_in(MPI_COMM_WORLD) == 0) {
            std::fill_n(block.get(), size, 'x');
            MPI_Send(block.get(), size + 1, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(block.get(), size + 1, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            require(std::all_of(block.get(), block.get() + size, [](char c) { return c == 'x'; }),
                    "every byte arrives");
        }
    }
}

/// The second message runs a few bytes past the end of its receive's buffer.
void overrun(const Arguments& arguments) {
    const int size = std::stoi(arguments.at(2));
    for (const int missing : {0, 4}) {
        if (rank_in(MPI_COMM_WORLD) == 0) {
            MPI_Send(std::vector<char>(size).data(), size, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(std::vector<char>(size - missing).data(), size, MPI_CHAR, 0, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

void reduce_on_device(const Arguments& /*arguments*/) {
    vrdma::bench::cuda::select_gpu(0);
    const Buffer buffer(Place::device, 8);
    MPI_Allreduce(MPI_IN_PLACE, buffer.data(), 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
}

/// Rank 1 disagrees with the others. If it is `silent`, each only waits for a message.
void disagree(const Arguments& arguments) {
    const std::string& how = arguments.at(2);
    const bool is_odd = rank_in(MPI_COMM_WORLD) == 1;
    int value = 1000;
    if (how == "root" || how == "silent" || (how == "call" && is_odd)) {
        MPI_Bcast(&value, 1, MPI_INT, is_odd == (how == "root") ? 1 : 0, MPI_COMM_WORLD);
    } else {
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, is_odd ? MPI_MAX : MPI_SUM, MPI_COMM_WORLD);
        std::puts("the allreduce has returned");
    }
}

}  // namespace

int main(int argc, char** argv) {
    const Arguments arguments(argv, argv + argc);
    const std::map<std::string, std::function<void(const Arguments&)>> programs{
        {"workers", spawn_worker},   {"killed", kill_one},
        {"killed-fatal", kill_one},  {"uninitialised", receive_into_new_memory},
        {"overrun", overrun},        {"mismatch", disagree},
        {"device", reduce_on_device}};
    if (arguments.at(1) == "early") {
        leave_early();
    } else {
        MPI_Init(&argc, &argv);
        programs.at(arguments[1])(arguments);
        MPI_Finalize();
    }
    std::puts("ok");
}
