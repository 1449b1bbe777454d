// Both ranks send and receive at once, in the ways that programs swap the edges of their domains.
#include <mpi.h>

#include <numeric>
#include <vector>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Halo final : public Workload {
  public:
    Halo(const Options& options, Test test, std::size_t size, int rank)
        : test_(test),
          touches_(options.touch),
          rank_(rank),
          width_(test == Test::column  ? std::gcd(size, sizeof(double))
                 : test >= Test::plane ? std::gcd(size, 256UL)
                                       : size),
          rows_(size > 0 ? size / width_ : 0),
          stride_(rows_ > 1 ? std::max(2 * width_, 72UL) : width_),
          out_(options.places.at(rank), rows_ * stride_),
          in_(options.places.at(rank), rows_ * stride_),
          packed_(test == Test::pack ? 2 * size : 0),
          count_(rows_ > 1 ? 1 : static_cast<int>(size)) {
        make_type();
        if (test == Test::persistent) {
            MPI_Recv_init(in_.data(), count_, type_, 1 - rank, 0, world, &requests_.front());
            MPI_Send_init(out_.data(), count_, type_, 1 - rank, 0, world, &requests_.back());
        }
    }
    ~Halo() override {
        for (MPI_Request& request : requests_) {
            if (request != MPI_REQUEST_NULL) {
                MPI_Request_free(&request);
            }
        }
        if (type_ != MPI_BYTE) {
            MPI_Type_free(&type_);
        }
    }

    [[nodiscard]] std::size_t messages() const override { return 1; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            if (touches_) {
                rewrite(out_.data(), width_, rows_, stride_);
            }
            test_ == Test::pack ? swap_packed() : swap();
            if (touches_) {
                read(in_.data(), width_, rows_, stride_);
            }
        }
    }

    void fill() override {
        seed_ += 2 * rows_;
        for (std::size_t row = 0; row < rows_; ++row) {
            out_.fill(row * stride_, width_, seed_ + 2 * row + rank_);
        }
    }
    void check() override {
        for (std::size_t row = 0; row < rows_; ++row) {
            expect(in_, row * stride_, width_, seed_ + 2 * row + 1 - rank_);
        }
    }

  private:
    void make_type() {
        if (rows_ > 1) {
            MPI_Type_create_hvector(static_cast<int>(rows_), static_cast<int>(width_),
                                    static_cast<MPI_Aint>(stride_), MPI_BYTE, &type_);
            MPI_Type_commit(&type_);
        }
    }

    void swap_packed() {
        const int size = static_cast<int>(packed_.size() / 2);
        int position = 0;
        MPI_Pack(out_.data(), count_, type_, packed_.data(), size, &position, world);
        MPI_Sendrecv(packed_.data(), size, MPI_PACKED, 1 - rank_, 0, packed_.data() + size, size,
                     MPI_PACKED, 1 - rank_, 0, world, MPI_STATUS_IGNORE);
        MPI_Unpack(packed_.data(), 2 * size, &position, in_.data(), count_, type_, world);
    }

    void swap() {
        const int peer = 1 - rank_;
        if (test_ == Test::type_once && rows_ > 1) {
            MPI_Type_free(&type_);
            make_type();
        }
        if (test_ == Test::sendrecv) {
            MPI_Sendrecv(out_.data(), count_, type_, peer, 0, in_.data(), count_, type_, peer, 0,
                         world, MPI_STATUS_IGNORE);
            return;
        }
        if (test_ == Test::persistent) {
            MPI_Startall(2, requests_.data());
        } else {
            const bool is_wild = test_ == Test::wildcard;
            MPI_Irecv(in_.data(), count_, type_, is_wild ? MPI_ANY_SOURCE : peer,
                      is_wild ? MPI_ANY_TAG : 0, world, &requests_.front());
            MPI_Isend(out_.data(), count_, type_, peer, 0, world, &requests_.back());
        }
        MPI_Waitall(2, requests_.data(), MPI_STATUSES_IGNORE);
    }

    Test test_;
    bool touches_;
    int rank_;
    std::size_t width_;
    std::size_t rows_;
    std::size_t stride_;
    Buffer out_;
    Buffer in_;
    std::vector<std::byte> packed_;  // what goes, and then what comes
    int count_;
    MPI_Datatype type_ = MPI_BYTE;
    std::array<MPI_Request, 2> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_halo(const Options& options, Test test, std::size_t size, int rank) {
    return std::make_unique<Halo>(options, test, size, rank);
}

}  // namespace vrdma::bench
