#include "bench/measure.hpp"

#include <mpi.h>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

double timed(Workload& work, std::size_t rounds) {
    MPI_Barrier(world);
    const double start = work.clock();
    work.run(rounds);
    return work.clock() - start;
}

/// Returns the seconds that the rounds themselves took.
double repeat(Workload& work, std::size_t rounds, bool verify) {
    if (!verify) {
        return timed(work, rounds);
    }
    double seconds = 0;
    for (std::size_t i = 0; i < rounds; ++i) {
        work.fill();
        seconds += timed(work, 1);
        work.check();
    }
    return seconds;
}

/// Warms up with ever more rounds, and from the last of them judges how many fill the time.
std::size_t rounds_for(Workload& work, const Options& options) {
    for (std::size_t rounds = 1;; rounds *= 4) {
        const double start = MPI_Wtime();
        repeat(work, rounds, options.verify);
        double spent = MPI_Wtime() - start;
        MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, world);
        if (spent >= options.seconds / 10) {
            return static_cast<std::size_t>(static_cast<double>(rounds) * options.seconds / spent) +
                   1;
        }
    }
}

MakeWorkload& maker_of(Test test) {
    constexpr std::array makers{make_exchange, make_exchange, make_exchange, make_puts,
                                make_puts,     make_copies,   make_face};
    if (test >= Test::idle) {
        return make_waiting;
    }
    if (test >= Test::ssend && test <= Test::self) {
        return make_calls;
    }
    if (test >= Test::halo) {
        return is_collective(test) ? make_collective : make_halo;
    }
    return test > Test::face ? make_puts : *makers.at(static_cast<std::size_t>(test));
}

}  // namespace

Figure measure(const Options& options, Test test, std::size_t size, int rank) {
    const auto work = maker_of(test)(options, test, size, rank);
    repeat(*work, 1, options.verify);  // connects, registers and touches pages
    const auto once = [&] {
        const std::size_t rounds =
            options.iterations ? *options.iterations : rounds_for(*work, options);
        return repeat(*work, rounds, options.verify) /
               static_cast<double>(rounds * work->messages());
    };
    return options.distance || options.near ? at_distance(options, rank, once) : Figure{once()};
}

}  // namespace vrdma::bench
