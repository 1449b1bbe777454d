// vrdma-bench: latency, bandwidth, exchanges and collectives.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "bench/cuda.hpp"
#include "bench/driver_calls.hpp"
#include "bench/measure.hpp"
#include "bench/overlap.hpp"
#include "bench/variables.hpp"
#include "bench/world.hpp"
#include "config.h"

namespace vrdma::bench {
namespace {

constexpr int bad_command_line = 2;

/// For before MPI_Init.
int rank_from_launcher() {
    const char* value = std::getenv("PMIX_RANK");
    return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : 0;
}

void print_title(const Options& options, Test test) {
    std::printf("\n# vrdma-bench %s Test v%s\n# Send Buffer on %s and Receive Buffer on %s\n",
                title_of(test), PACKAGE_VERSION, name_of(options.places[0]),
                name_of(options.places[1]));
}

void run_overlap(const Options& options, Test test, int rank) {
    if (rank == 0) {
        print_title(options, test);
        std::printf("%-10s%20s%20s%20s%s%s\n", "# Size", "Share in MPI (%)", "No pause (us)",
                    "In MPI (us)", options.compute ? "   Work delayed (us)" : "",
                    options.verify ? "          Validation" : "");
    }
    for (const std::size_t size : options.sizes) {
        const Overlap found = measure_overlap(options, test, size, rank);
        if (rank != 0) {
            continue;
        }
        std::printf("%-10zu%20.1f%20.1f%20.1f", size, 100 * found.in_mpi / found.alone,
                    found.alone * 1e6, found.in_mpi * 1e6);
        if (options.compute) {
            std::printf("%20.1f", found.delay * 1e6);
        }
        std::printf("%s\n", options.verify ? "                Pass" : "");
        std::fflush(stdout);
    }
}

bool shows_time(Test test) {
    return test == Test::latency || test == Test::put_latency || test >= Test::face;
}

void print_columns(const Options& options, Test test) {
    std::printf("%-10s%20s%s%s%s\n", "# Size",
                shows_time(test) ? "Latency (us)" : "Bandwidth (MB/s)",
                test == Test::rate ? "          Messages/s" : "",
                options.verify ? "          Validation" : "", options.near ? "   Cores" : "");
}

void print_figure(const Options& options, Test test, std::size_t size, const Figure& figure) {
    const double seconds = figure.seconds;
    std::printf("%-10zu%20.3f", size,
                shows_time(test) ? seconds * 1e6 : static_cast<double>(size) / seconds / 1e6);
    if (test == Test::rate) {
        std::printf("%20.2f", 1 / seconds);
    }
    std::printf("%s%*s\n", options.verify ? "                Pass" : "", options.near ? 8 : 0,
                figure.cores);
    std::fflush(stdout);
}

void run(const Options& options, Test test, int rank) {
    if (test == Test::driver_calls) {
        if (rank == 0) {
            print_title(options, test);
            std::printf("%-40s%12s\n", "# Call", "Time (us)");
        }
        time_driver_calls(options, rank);
        return;
    }
    if (rank == 0) {
        print_title(options, test);
        print_columns(options, test);
    }
    for (const std::size_t size : test == Test::barrier     ? std::vector{0UL}
                                  : test == Test::fetch_add ? std::vector{8UL}
                                                            : options.sizes) {
        const Figure figure = measure(options, test, size, rank);
        MPI_Barrier(world);  // rank 1 has found nothing wrong either
        if (rank == 0) {
            print_figure(options, test, size, figure);
        }
    }
}

void tell_lane() {
    for (const std::string lane : {"shm", "verbs", "tcp"}) {
        if (read_variable(lane + "_messages") > 0) {
            std::printf("\n# Lane: %s\n", lane.c_str());
            return;
        }
    }
    std::printf("\n# Lane: none, as vrdma was not used (--mca btl vrdma selects it)\n");
}

void run_tests(const Options& options, int rank) {
    if (options.pair) {
        keep_pair();
    }
    for (const Test test : world != MPI_COMM_NULL ? options.tests : std::vector<Test>()) {
        is_overlap(test) ? run_overlap(options, test, rank) : run(options, test, rank);
    }
    if (options.pair) {
        release_pair();
    }
}

int run_all(const Options& options, int& rank) {
    const bool any_device = std::ranges::count(options.places, Place::device) > 0;
    // Before MPI_Init, which other transports than vrdma need.
    if (options.places.at(rank % 2) == Place::device) {
        cuda::select_gpu(options.gpu.value_or(rank % std::max(cuda::gpu_count(), 1)));
    } else if (options.gpu) {
        try {
            cuda::select_gpu(*options.gpu);  // smcuda starts only in a rank that has a context
        } catch (const std::runtime_error&) {
            // This rank's buffers need no GPU.
        }
    }
    int ranks = 0;
    int threads = 0;
    const bool is_threaded = options.threads > 1 || options.thread_multiple;
    MPI_Init_thread(nullptr, nullptr, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE,
                    &threads);
    MPI_T_init_thread(threads, &threads);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const bool can_run = ranks == 2 || (ranks > 2 && options.pair) ||
                         (ranks > 2 && !options.distance && !options.near &&
                          std::ranges::all_of(options.tests, is_collective));
    if (can_run) {
        if (any_device && !takes_device_buffers()) {
            throw std::runtime_error(
                "this job takes no device buffers. Run it with --mca btl vrdma, in any Open MPI 5 "
                "or in a CUDA-aware 4.1");
        }
        run_tests(options, rank);
    }
    if (rank == 0 && can_run) {
        tell_lane();
    } else if (rank == 0) {
        std::fprintf(stderr, "vrdma-bench: needs 2 ranks, not %d: start it with mpirun -np 2\n",
                     ranks);
    }
    MPI_T_finalize();
    MPI_Finalize();
    return can_run ? EXIT_SUCCESS : bad_command_line;
}

}  // namespace
}  // namespace vrdma::bench

int main(int argc, char** argv) {
    using namespace vrdma::bench;
    int rank = rank_from_launcher();
    try {
        const Options options = parse_options({argv + 1, argv + argc});
        if (!options.help && !options.version) {
            return run_all(options, rank);
        }
        if (rank == 0) {
            std::fputs(options.help ? usage : "vrdma-bench " PACKAGE_VERSION "\n", stdout);
        }
        return EXIT_SUCCESS;
    } catch (const std::invalid_argument& error) {
        std::fprintf(stderr, "vrdma-bench: %s; see --help\n", error.what());
        return bad_command_line;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "vrdma-bench: rank %d: %s\n", rank, error.what());
        int started = 0;
        MPI_Initialized(&started);
        return started != 0 ? MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE) : EXIT_FAILURE;
    }
}
