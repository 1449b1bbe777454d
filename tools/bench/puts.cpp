// Accesses to a window of the program's own memory, and a flush or a fence. Open MPI would map an
// allocated window into both ranks, and use no transport.
#include <mpi.h>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Puts final : public Workload {
  public:
    Puts(const Options& options, Test test, std::size_t size, int rank)
        : test_(test),
          rank_(rank),
          size_(test == Test::fetch_add ? sizeof seed_ : size),
          count_(test == Test::put_bandwidth ? options.window : 1),
          stride_(options.verify ? size : 0),
          buffer_(options.places.at(rank), size_ + stride_ * (count_ - 1)) {
        buffer_.fill(0, buffer_.size(), 0);
        open();
    }
    ~Puts() override { close(); }

    [[nodiscard]] std::size_t messages() const override { return count_; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            for (std::size_t i = 0; rank_ == 0 && i < count_; ++i) {
                access(i * stride_);
            }
            if (test_ == Test::put_fence) {
                MPI_Win_fence(0, window_);
            } else if (test_ == Test::window) {
                close();
                open();
            } else if (rank_ == 0) {
                MPI_Win_flush(1, window_);
            }
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }

    void fill() override {
        ++seed_;
        if (rank_ == 0) {
            buffer_.fill(0, buffer_.size(), seed_);
        } else {
            buffer_.write(0, std::vector<std::byte>(buffer_.size()));  // for sums to give the same
        }
    }
    void check() override {
        if (test_ != Test::put_fence) {
            MPI_Win_sync(window_);
        }
        expect(buffer_, 0, buffer_.size(), seed_);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank_ == 0 && test_ != Test::put_fence) {
            check_get_and_addition();
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }

  private:
    void open() {
        MPI_Win_create(buffer_.data(), static_cast<MPI_Aint>(buffer_.size()), 1, MPI_INFO_NULL,
                       MPI_COMM_WORLD, &window_);
        test_ == Test::put_fence ? MPI_Win_fence(0, window_)
                                 : MPI_Win_lock_all(MPI_MODE_NOCHECK, window_);
    }
    void close() {
        if (test_ != Test::put_fence) {
            MPI_Win_unlock_all(window_);
        }
        MPI_Win_free(&window_);
    }

    void access(std::size_t offset) {
        const std::byte* data = buffer_.data() + offset;
        const int size = static_cast<int>(size_);
        if (test_ == Test::fetch_add) {
            MPI_Fetch_and_op(data, &fetched_, MPI_UINT64_T, 1, 0, MPI_SUM, window_);
        } else if (test_ == Test::accumulate) {
            const bool in_words = size % 8 == 0;
            const int count = in_words ? size / 8 : size;
            MPI_Datatype type = in_words ? MPI_UINT64_T : MPI_UINT8_T;
            MPI_Accumulate(data, count, type, 1, 0, count, type, MPI_SUM, window_);
        } else {
            MPI_Put(data, size, MPI_BYTE, 1, static_cast<MPI_Aint>(offset), size, MPI_BYTE,
                    window_);
        }
    }

    void check_get_and_addition() {
        const int size = static_cast<int>(size_);
        buffer_.fill(0, size_, 0);
        MPI_Get(buffer_.data(), size, MPI_BYTE, 1, 0, size, MPI_BYTE, window_);
        MPI_Win_flush(1, window_);
        expect(buffer_, 0, size_, seed_);
        if (size_ < sizeof seed_) {
            return;
        }
        std::array<std::uint64_t, 2> old{};
        for (std::uint64_t& word : old) {
            MPI_Fetch_and_op(&seed_, &word, MPI_UINT64_T, 1, 0, MPI_SUM, window_);
            MPI_Win_flush(1, window_);
        }
        if (old[1] != old[0] + seed_) {
            throw std::runtime_error("an atomic addition gave a wrong sum");
        }
    }

    Test test_;
    int rank_;
    std::size_t size_;
    std::size_t count_;
    std::size_t stride_;
    Buffer buffer_;
    MPI_Win window_ = MPI_WIN_NULL;
    std::uint64_t seed_ = 0;
    std::uint64_t fetched_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_puts(const Options& options, Test test, std::size_t size, int rank) {
    return std::make_unique<Puts>(options, test, size, rank);
}

}  // namespace vrdma::bench
