#include "bench/overlap.hpp"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "bench/spinner.hpp"
#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

/// Each rank starts its receives and its sends, pauses, and waits for them all.
class Swap final : public Workload {
  public:
    Swap(const Options& options, std::size_t size, int rank)
        : rank_(rank),
          size_(size),
          width_(options.gaps ? std::gcd(size, 64UL) : size),
          spread_(options.gaps ? 2 : 1),
          requests_(2 * options.burst),
          buffer_(options.places.at(rank), requests_.size() * spread_ * size, options.allocator) {
        buffer_.fill(0, buffer_.size(), 0);
        MPI_Type_create_hvector(static_cast<int>(rows()), static_cast<int>(width_),
                                static_cast<MPI_Aint>(spread_ * width_), MPI_BYTE, &type_);
        MPI_Type_commit(&type_);
    }
    ~Swap() override { MPI_Type_free(&type_); }

    [[nodiscard]] std::size_t messages() const override { return requests_.size(); }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            const double start = MPI_Wtime();
            for (std::size_t i = 1 - rank_; i < messages(); i += 2) {
                MPI_Irecv(buffer_.data() + offset(i, 0), 1, type_, 1 - rank_, 0, world,
                          &requests_[i]);
            }
            for (std::size_t i = rank_; i < messages(); i += 2) {
                MPI_Isend(buffer_.data() + offset(i, 0), 1, type_, 1 - rank_, 0, world,
                          &requests_[i]);
            }
            take_pause();
            MPI_Waitall(static_cast<int>(messages()), requests_.data(), MPI_STATUSES_IGNORE);
            in_mpi = MPI_Wtime() - start - paused;
        }
    }

    void fill() override {
        seed_ += messages() * rows();
        for (std::size_t i = rank_; i < messages(); i += 2) {
            for (std::size_t row = 0; row < rows(); ++row) {
                buffer_.fill(offset(i, row), width_, seed_ + i * rows() + row);
            }
        }
    }
    void check() override {
        for (std::size_t i = 0; i < messages(); ++i) {
            for (std::size_t row = 0; row < rows(); ++row) {
                expect(buffer_, offset(i, row), width_, seed_ + i * rows() + row);
            }
        }
    }

  private:
    [[nodiscard]] std::size_t rows() const { return size_ > 0 ? size_ / width_ : 0; }
    [[nodiscard]] std::size_t offset(std::size_t message, std::size_t row) const {
        return spread_ * (message * size_ + row * width_);
    }

    int rank_;
    std::size_t size_;
    std::size_t width_;
    std::size_t spread_;
    std::vector<MPI_Request> requests_;
    Buffer buffer_;
    MPI_Datatype type_ = MPI_DATATYPE_NULL;
    std::uint64_t seed_ = 0;
};

double median_of_slower(std::vector<double> times) {
    MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                  world);
    std::ranges::sort(times);
    return times[times.size() / 2];
}

/// Returns the time in MPI and that of the pause.
std::pair<double, double> time_rounds(Workload& swap, std::size_t rounds, bool verify) {
    std::vector<double> in_mpi;
    std::vector<double> paused;
    for (std::size_t round = 0; round < rounds; ++round) {
        verify ? swap.fill() : void();
        MPI_Barrier(world);
        swap.run(1);
        verify ? swap.check() : void();
        in_mpi.push_back(swap.in_mpi);
        paused.push_back(swap.paused);
    }
    return {median_of_slower(in_mpi), median_of_slower(paused)};
}

}  // namespace

Overlap measure_overlap(const Options& options, Test test, std::size_t size, int rank) {
    constexpr std::size_t usual_rounds = 15;
    const std::size_t rounds = options.iterations.value_or(usual_rounds);
    const std::unique_ptr<Workload> work =
        test == Test::overlap ? std::make_unique<Swap>(options, size, rank)
                              : make_collective(options, Test::iallreduce, size, rank);
    Workload& swap = *work;
    swap.pause = [] {};
    time_rounds(swap, 2, options.verify);  // connects, registers and touches pages
    const double alone = time_rounds(swap, rounds, options.verify).first;
    const std::chrono::duration<double> pause(4 * alone + 0.002);
    std::optional<Spinner> spinner;
    if (options.compute && options.places.at(rank % 2) == Place::device) {
        spinner.emplace();
    }
    swap.pause = [&] {
        if (spinner) {
            spinner->launch(pause.count());
            cuda::call("cuStreamSynchronize", nullptr);
        } else {
            options.compute ? compute(pause.count()) : std::this_thread::sleep_for(pause);
        }
    };
    const auto [in_mpi, paused] = time_rounds(swap, rounds, options.verify);
    return {alone, in_mpi, paused - pause.count()};
}

}  // namespace vrdma::bench
