// Two ranks exchange bursts of messages, for test/bench/cost to count their instructions.
//
//   cost SIZE ROUNDS BURST
//
// Each rank sleeps until what it is about to wait for has happened, so that no polling is counted.
#include <mpi.h>
#include <unistd.h>

#include <string>
#include <vector>

namespace {

constexpr unsigned pause_microseconds = 60'000;

struct Burst {
    int size;
    int other;
    std::vector<MPI_Request> requests;
    std::vector<char> data = std::vector<char>(size * requests.size());

    void start(bool sends) {
        for (std::size_t i = 0; i < requests.size(); ++i) {
            if (sends) {
                MPI_Isend(&data[i * size], size, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[i]);
            } else {
                MPI_Irecv(&data[i * size], size, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[i]);
            }
        }
    }
    void wait() {
        MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    }
};

void step(Burst& burst, bool sends, bool starts) {
    starts ? burst.start(sends) : burst.wait();
}

}  // namespace

// callgrind counts within these, by name.
extern "C" [[gnu::noinline]] void counted_send(Burst& burst, bool starts) {
    step(burst, true, starts);
}
extern "C" [[gnu::noinline]] void counted_receive(Burst& burst, bool starts) {
    step(burst, false, starts);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    const std::vector<std::string> arguments(argv, argv + argc);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    Burst out{std::stoi(arguments.at(1)), 1 - rank,
              std::vector<MPI_Request>(std::stoi(arguments.at(3)))};
    Burst in = out;
    constexpr int warm_up = 8;
    for (int round = -warm_up; round < std::stoi(arguments.at(2)); ++round) {
        if (rank == 0 && round >= 0) {
            counted_receive(in, true);
            counted_send(out, true);
            usleep(pause_microseconds);
            counted_receive(in, false);
            counted_send(out, false);
        } else {
            in.start(false);
            rank == 0 ? out.start(true) : in.wait();
            rank == 0 ? in.wait() : out.start(true);
            out.wait();
        }
    }
    MPI_Finalize();
}
