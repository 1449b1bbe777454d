#include "bench/distance.hpp"

#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <stdexcept>
#include <string>
#include <thread>

#include "bench/world.hpp"

namespace vrdma::bench {
namespace {

MPI_Win share_a_word(int rank) {
    MPI_Comm node = MPI_COMM_NULL;
    int ranks = 0;
    MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &ranks);
    if (ranks != 2) {
        throw std::runtime_error("--distance and --near need both ranks on one node");
    }
    MPI_Win window = MPI_WIN_NULL;
    int* word = nullptr;
    MPI_Win_allocate_shared(sizeof *word, 1, MPI_INFO_NULL, node, &word, &window);
    MPI_Comm_free(&node);
    *word = 0;
    MPI_Barrier(world);
    return window;
}

/// The ranks take turns to raise rank 0's word. Both get rank 0's figure.
double nanoseconds_to_cross(MPI_Win window, int rank) {
    constexpr int tries = 3;  // of which the best counts, as a rank may be interrupted
    constexpr int crossings = 100;
    MPI_Aint size = 0;
    int unit = 0;
    int* shared = nullptr;
    MPI_Win_shared_query(window, 0, &size, &unit, &shared);
    const std::atomic_ref word(*shared);
    double best = INFINITY;
    for (int i = 0; i < tries; ++i) {
        const double start = MPI_Wtime();
        for (int turn = rank; turn < crossings; turn += 2) {
            while (word.load() != turn) {
            }
            word.store((turn + 1) % crossings, std::memory_order_release);
        }
        best = std::min(best, (MPI_Wtime() - start) * 1e9 / crossings);
    }
    MPI_Bcast(&best, 1, MPI_DOUBLE, 0, world);
    return best;
}

}  // namespace

Figure at_distance(const Options& options, int rank, const std::function<double()>& measure) {
    constexpr double patience = 1000;  // times what a measurement should take
    MPI_Win window = share_a_word(rank);
    const Interval wanted = options.distance.value_or(Interval{0, SIZE_MAX});
    std::size_t found = 0;
    const auto look = [&]() -> std::optional<std::string_view> {
        MPI_Barrier(world);  // a send may still need progress, which the next call does not make
        found = std::lround(nanoseconds_to_cross(window, rank));
        if (found < wanted.min || found > wanted.max) {
            return std::nullopt;
        }
        return !options.near ? "" : found <= *options.near ? "near" : "far";
    };
    const double deadline = MPI_Wtime() + patience * options.seconds;
    for (;;) {
        // A host places a core afresh when it wakes.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        if (const auto cores = look()) {
            const double seconds = measure();
            if (look() == cores) {
                MPI_Win_free(&window);
                return {seconds, cores->data()};
            }
        }
        if (rank == 0 && MPI_Wtime() > deadline) {
            throw std::runtime_error(
                "a cache line takes " + std::to_string(found) + " ns from rank to rank; " +
                (options.distance ? "widen --distance" : "give --near another time") +
                ", or bind the ranks to other cores");
        }
    }
}

}  // namespace vrdma::bench
