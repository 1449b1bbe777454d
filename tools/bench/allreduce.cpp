// An allreduce of bytes by exclusive or. Rank 1 gives zeros, so the result is rank 0's pattern.
#include <mpi.h>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Allreduce final : public Workload {
  public:
    Allreduce(Place place, std::size_t size, int rank)
        : rank_(rank), in_(place, size), out_(place, size) {
        in_.write(0, std::vector<std::byte>(size));
    }

    [[nodiscard]] std::size_t messages() const override { return 1; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            MPI_Allreduce(in_.data(), out_.data(), static_cast<int>(in_.size()), MPI_UINT8_T,
                          MPI_BXOR, MPI_COMM_WORLD);
        }
    }

    void fill() override { in_.fill(0, rank_ == 0 ? in_.size() : 0, ++seed_); }
    void check() override { expect(out_, 0, out_.size(), seed_); }

  private:
    int rank_;
    Buffer in_;
    Buffer out_;
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_allreduce(const Options& options, Test /*test*/, std::size_t size,
                                         int rank) {
    return std::make_unique<Allreduce>(options.places.at(rank), size, rank);
}

}  // namespace vrdma::bench
