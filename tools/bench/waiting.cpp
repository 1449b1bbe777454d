// What a wait costs the rank itself, and others that want its core. The size is a time in
// microseconds.
#include <chrono>
#include <ctime>
#include <stdexcept>
#include <thread>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

double seconds_of(clockid_t clock) {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

class Waiting final : public Workload {
  public:
    Waiting(const Options& options, Test test, std::size_t size, int rank)
        : test_(test),
          rank_(rank),
          seconds_(static_cast<double>(size) / 1e6),
          word_(options.places.at(rank % 2), sizeof(double)) {}

    [[nodiscard]] std::size_t messages() const override { return 1; }
    [[nodiscard]] double clock() const override {
        return test_ == Test::idle   ? seconds_of(CLOCK_PROCESS_CPUTIME_ID)
               : test_ == Test::wake ? delays_
                                     : MPI_Wtime();
    }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            if (test_ == Test::idle || test_ == Test::wake) {
                rank_ == 0 ? receive() : send_late();
                continue;
            }
            if (test_ == Test::steps) {
                compute(seconds_);
            } else if (rank_ == 0) {
                const std::jthread helper(compute, seconds_);
                compute(seconds_);
            }
            MPI_Barrier(world);
        }
    }

    void fill() override {}
    void check() override { throw std::runtime_error("this test has no data for --verify"); }

  private:
    void send_late() {
        std::this_thread::sleep_for(std::chrono::duration<double>(seconds_));
        const double time = seconds_of(CLOCK_MONOTONIC);
        word_.write(0, std::as_bytes(std::span(&time, 1)));
        MPI_Ssend(word_.data(), 1, MPI_DOUBLE, 0, 0, world);
    }

    void receive() {
        double time = 0;
        MPI_Recv(word_.data(), 1, MPI_DOUBLE, 1, 0, world, MPI_STATUS_IGNORE);
        word_.read(0, std::as_writable_bytes(std::span(&time, 1)));
        delays_ += seconds_of(CLOCK_MONOTONIC) - time;
    }

    Test test_;
    int rank_;
    double seconds_;
    Buffer word_;
    double delays_ = 0;
};

}  // namespace

void compute(double seconds) {
    for (const double end = seconds_of(CLOCK_THREAD_CPUTIME_ID) + seconds;
         seconds_of(CLOCK_THREAD_CPUTIME_ID) < end;) {
        for (const double until = seconds_of(CLOCK_MONOTONIC) + 5e-6;
             seconds_of(CLOCK_MONOTONIC) < until;) {
        }
    }
}

std::unique_ptr<Workload> make_waiting(const Options& options, Test test, std::size_t size,
                                       int rank) {
    return std::make_unique<Waiting>(options, test, size, rank);
}

}  // namespace vrdma::bench
