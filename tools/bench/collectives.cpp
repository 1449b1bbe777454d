// One collective operation among all ranks. The size is that of a rank's block. In a reduction all
// but one rank give zeros, so the result is that rank's pattern.
#include <mpi.h>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

int count_ranks() {
    int ranks = 0;
    MPI_Comm_size(world, &ranks);
    return ranks;
}

class Collective final : public Workload {
  public:
    Collective(const Options& options, Test test, std::size_t size, int rank)
        : test_(test),
          touches_(options.touch),
          rank_(rank),
          size_(test == Test::barrier ? 0 : size),
          in_blocks_(test == Test::reduce_scatter || test == Test::alltoall ? ranks_ : 1),
          out_blocks_(test == Test::allgather || test == Test::alltoall ? ranks_ : 1),
          in_(options.places.at(rank % 2), in_blocks_ * size_),
          out_(options.places.at(rank % 2), out_blocks_ * size_) {
        in_.write(0, std::vector<std::byte>(in_.size()));
    }

    [[nodiscard]] std::size_t messages() const override { return 1; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            // The root goes round, or a bcast and a reduce would be streams with no answer.
            root_ = root_ + 1 < ranks_ ? root_ + 1 : 0;
            if (touches_ && (test_ != Test::bcast || rank_ == root_)) {
                rewrite(in_.data(), in_.size());
            }
            const double start = pause ? MPI_Wtime() : 0;
            call();
            in_mpi = pause ? MPI_Wtime() - start - paused : 0;
            if (touches_ && has_result()) {
                read(out_.data(), out_.size());
            }
        }
    }

    void fill() override {
        seed_ += ranks_ * ranks_;
        const bool moves = test_ == Test::bcast || out_blocks_ > 1;
        for (int block = 0; block < in_blocks_ && (moves || rank_ == 0); ++block) {
            in_.fill(block * size_, size_, seed_ + rank_ * ranks_ + block);
        }
    }
    void check() override {
        for (int block = 0; block < out_blocks_ && has_result(); ++block) {
            const int from = test_ == Test::bcast ? root_ : block;
            expect(out_, block * size_, size_,
                   seed_ + from * ranks_ + (in_blocks_ > 1 ? rank_ : 0));
        }
    }

  private:
    [[nodiscard]] bool has_result() const {
        return test_ == Test::bcast ? rank_ != root_ : test_ != Test::reduce || rank_ == root_;
    }

    void call() {
        const int bytes = static_cast<int>(size_);
        const bool in_words = size_ % sizeof(std::uint64_t) == 0;
        const int count = in_words ? bytes / static_cast<int>(sizeof(std::uint64_t)) : bytes;
        MPI_Datatype type = in_words ? MPI_UINT64_T : MPI_UINT8_T;

        MPI_Request request = MPI_REQUEST_NULL;
        switch (test_) {
            case Test::barrier:
                MPI_Barrier(world);
                break;
            case Test::bcast:
                MPI_Bcast((rank_ == root_ ? in_ : out_).data(), bytes, MPI_BYTE, root_, world);
                break;
            case Test::reduce:
                MPI_Reduce(in_.data(), out_.data(), count, type, MPI_SUM, root_, world);
                break;
            case Test::allreduce:
                MPI_Allreduce(in_.data(), out_.data(), count, type, MPI_SUM, world);
                break;
            case Test::iallreduce:
                MPI_Iallreduce(in_.data(), out_.data(), count, type, MPI_SUM, world, &request);
                take_pause();
                MPI_Wait(&request, MPI_STATUS_IGNORE);
                break;
            case Test::reduce_scatter:
                MPI_Reduce_scatter_block(in_.data(), out_.data(), count, type, MPI_SUM, world);
                break;
            case Test::allgather:
                MPI_Allgather(in_.data(), bytes, MPI_BYTE, out_.data(), bytes, MPI_BYTE, world);
                break;
            case Test::alltoall:
                MPI_Alltoall(in_.data(), bytes, MPI_BYTE, out_.data(), bytes, MPI_BYTE, world);
                break;
            default:
                MPI_Comm copy = MPI_COMM_NULL;
                MPI_Comm_dup(world, &copy);
                MPI_Allreduce(in_.data(), out_.data(), count, type, MPI_SUM, copy);
                MPI_Comm_free(&copy);
        }
    }

    Test test_;
    bool touches_;
    int rank_;
    int ranks_ = count_ranks();
    int root_ = 0;
    std::size_t size_;
    int in_blocks_;
    int out_blocks_;
    Buffer in_;
    Buffer out_;
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_collective(const Options& options, Test test, std::size_t size,
                                          int rank) {
    return std::make_unique<Collective>(options, test, size, rank);
}

}  // namespace vrdma::bench
