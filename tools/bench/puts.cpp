// Rank 0's accesses to rank 1's window, with each way to synchronize them.
#include <optional>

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
          count_(test == Test::put_bandwidth || test == Test::gets ? options.window : 1),
          is_allocated_(options.allocated),
          buffer_(std::in_place, options.places.at(rank), size_ * count_) {
        MPI_Group all = MPI_GROUP_NULL;
        MPI_Comm_group(world, &all);
        MPI_Group_excl(all, 1, &rank, &peer_);
        MPI_Group_free(&all);
        open();
        buffer_->fill(0, buffer_->size(), 0);
        MPI_Barrier(world);
    }
    ~Puts() override {
        close();
        MPI_Group_free(&peer_);
    }

    [[nodiscard]] std::size_t messages() const override { return count_; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            if (test_ == Test::post_start) {
                rank_ == 0 ? MPI_Win_start(peer_, 0, window_) : MPI_Win_post(peer_, 0, window_);
            } else if (test_ == Test::lock_get && rank_ == 0) {
                MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window_);
            }
            for (std::size_t i = 0; rank_ == 0 && i < count_; ++i) {
                access(i * size_);
            }
            if (test_ == Test::post_start) {
                rank_ == 0 ? MPI_Win_complete(window_) : MPI_Win_wait(window_);
            } else if (test_ == Test::put_fence) {
                MPI_Win_fence(0, window_);
            } else if (test_ == Test::window) {
                close();
                open();
            } else if (rank_ == 0) {
                test_ == Test::lock_get ? MPI_Win_unlock(1, window_) : MPI_Win_flush(1, window_);
            }
        }
        MPI_Barrier(world);
    }

    void fill() override {
        ++seed_;
        if (rank_ == (is_get() ? 1 : 0)) {
            buffer_->fill(0, buffer_->size(), seed_);
        } else {
            buffer_->write(0,
                           std::vector<std::byte>(buffer_->size()));  // for sums to give the same
        }
    }
    void check() override {
        if (locks_all()) {
            MPI_Win_sync(window_);
        }
        expect(*buffer_, 0, buffer_->size(), seed_);
        MPI_Barrier(world);
        if (rank_ == 0 && locks_all()) {
            check_get_and_addition();
        }
        MPI_Barrier(world);
    }

  private:
    [[nodiscard]] bool is_get() const { return test_ >= Test::get && test_ <= Test::lock_get; }
    [[nodiscard]] bool locks_all() const {
        return test_ != Test::put_fence && test_ != Test::lock_get && test_ != Test::post_start;
    }

    void open() {
        const std::size_t size = buffer_->size();
        if (is_allocated_) {
            std::byte* base = nullptr;
            MPI_Win_allocate(static_cast<MPI_Aint>(size), 1, MPI_INFO_NULL, world, &base, &window_);
            buffer_.emplace(Place::host, base, size);
        } else {
            MPI_Win_create(buffer_->data(), static_cast<MPI_Aint>(size), 1, MPI_INFO_NULL, world,
                           &window_);
        }
        if (test_ == Test::put_fence) {
            MPI_Win_fence(0, window_);
        } else if (locks_all()) {
            MPI_Win_lock_all(MPI_MODE_NOCHECK, window_);
        }
    }
    void close() {
        if (locks_all()) {
            MPI_Win_unlock_all(window_);
        }
        MPI_Win_free(&window_);
    }

    void access(std::size_t offset) {
        std::byte* data = buffer_->data() + offset;
        const int size = static_cast<int>(size_);
        if (test_ == Test::fetch_add) {
            MPI_Fetch_and_op(data, &fetched_, MPI_UINT64_T, 1, 0, MPI_SUM, window_);
        } else if (is_get()) {
            MPI_Get(data, size, MPI_BYTE, 1, static_cast<MPI_Aint>(offset), size, MPI_BYTE,
                    window_);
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
        buffer_->fill(0, size_, 0);
        MPI_Get(buffer_->data(), size, MPI_BYTE, 1, 0, size, MPI_BYTE, window_);
        MPI_Win_flush(1, window_);
        expect(*buffer_, 0, size_, seed_);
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
    bool is_allocated_;
    std::optional<Buffer> buffer_;
    MPI_Group peer_ = MPI_GROUP_NULL;
    MPI_Win window_ = MPI_WIN_NULL;
    std::uint64_t seed_ = 0;
    std::uint64_t fetched_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_puts(const Options& options, Test test, std::size_t size, int rank) {
    return std::make_unique<Puts>(options, test, size, rank);
}

}  // namespace vrdma::bench
