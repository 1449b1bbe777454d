// A ping-pong of a box's face: short rows with gaps between them.
#include <mpi.h>

#include <numeric>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Face final : public Workload {
  public:
    Face(Place place, std::size_t size, int rank)
        : rank_(rank),
          width_(std::gcd(size, 64UL)),
          rows_(size / width_),
          box_(place, spread * size) {
        MPI_Type_create_hvector(static_cast<int>(rows_), static_cast<int>(width_),
                                static_cast<MPI_Aint>(spread * width_), MPI_BYTE, &type_);
        MPI_Type_commit(&type_);
    }
    ~Face() override { MPI_Type_free(&type_); }

    [[nodiscard]] std::size_t messages() const override { return 2; }

    void run(std::size_t rounds) override {
        for (std::size_t turn = 0; turn < 2 * rounds; ++turn) {
            if (static_cast<int>(turn % 2) == rank_) {
                MPI_Send(box_.data(), 1, type_, 1 - rank_, 0, world);
            } else {
                MPI_Recv(box_.data(), 1, type_, 1 - rank_, 0, world, MPI_STATUS_IGNORE);
            }
        }
    }

    void fill() override {
        ++seed_;
        for (std::size_t row = 0; rank_ == 0 && row < rows_; ++row) {
            box_.fill(row * spread * width_, width_, seed_ + row);
        }
    }
    void check() override {
        for (std::size_t row = 0; row < rows_; ++row) {
            expect(box_, row * spread * width_, width_, seed_ + row);
        }
    }

  private:
    static constexpr std::size_t spread = 4;

    int rank_;
    std::size_t width_;
    std::size_t rows_;
    Buffer box_;
    MPI_Datatype type_ = MPI_DATATYPE_NULL;
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_face(const Options& options, Test /*test*/, std::size_t size,
                                    int rank) {
    return std::make_unique<Face>(options.places.at(rank), size, rank);
}

}  // namespace vrdma::bench
