// What the tests of windows share.
#pragma once

#include "bench/cuda.hpp"
#include "mpi/job.hpp"

namespace vrdma::test {

enum class Flavour : std::uint8_t { created, allocated, dynamic, device };

/// Some words, and then a block for each of a short and a long transfer.
inline constexpr std::size_t words = 64;
inline constexpr std::array blocks{std::pair(words, 101UL), std::pair(words + 101, 300 * kib)};
inline constexpr std::size_t window_size = 400 * kib;

inline int target() {
    return (rank() + ranks() / 2) % ranks();
}

inline int origin() {
    return (rank() + ranks() - ranks() / 2) % ranks();
}

inline std::string flavour_name(const testing::TestParamInfo<Flavour>& info) {
    return std::array{"created", "allocated", "dynamic", "device"}.at(static_cast<int>(info.param));
}

class Window : public testing::TestWithParam<Flavour> {
  protected:
    void SetUp() override {
        const bool on_device = GetParam() == Flavour::device;
        if (on_device) {
            bench::cuda::select_gpu(0);
        }
        base = buffer_.emplace(on_device ? Place::device : Place::host, window_size).data();
        buffer_->write(0, std::array<std::byte, words>{});
        starts_.resize(ranks());
        if (GetParam() == Flavour::allocated) {
            MPI_Win_allocate(window_size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
            std::fill_n(base, words, std::byte{});
        } else if (GetParam() == Flavour::dynamic) {
            MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
            MPI_Win_attach(window, base, window_size);
            MPI_Allgather(&base, 1, MPI_AINT, starts_.data(), 1, MPI_AINT, MPI_COMM_WORLD);
        } else {
            MPI_Win_create(base, window_size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        before_ = read_variable(lane() + "_one_sided");
    }

    void TearDown() override {
        unsigned long crossed = read_variable(lane() + "_one_sided") - before_;
        MPI_Allreduce(MPI_IN_PLACE, &crossed, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
        // On one node, osc/rdma maps allocated windows into every rank.
        if (lane() == "verbs" ||
            (lane() == "shm" && !(under_osc_rdma() && GetParam() == Flavour::allocated))) {
            EXPECT_GT(crossed, 0U) << "vrdma was bypassed";
        }
        if (GetParam() == Flavour::dynamic) {
            MPI_Win_detach(window, base);
        }
        MPI_Win_free(&window);
    }

    /// Whether the job has asked for Open MPI's component.
    static bool under_osc_rdma() { return bench::read_parameter("osc") == "rdma"; }
    static Place place() { return GetParam() == Flavour::device ? Place::device : Place::host; }
    /// This rank's memory.
    [[nodiscard]] Buffer memory() const { return {place(), base, window_size}; }

    [[nodiscard]] MPI_Aint at(int owner, std::size_t offset) const {
        return starts_[owner] + offset;
    }

    /// `epoch(work)` opens an epoch on target(), runs `work`, and closes it for both sides.
    template <typename Epoch>
    void put_and_get(Epoch epoch) {
        for (const auto& [offset, size] : blocks) {
            Buffer out(place(), size);
            const Buffer back(place(), size);
            const auto count = static_cast<int>(size);
            const MPI_Aint there = at(target(), offset);
            out.fill(0, size, rank() + size);
            epoch([&] {
                MPI_Put(out.data(), count, MPI_BYTE, target(), there, count, MPI_BYTE, window);
            });
            EXPECT_EQ(memory().check(offset, size, origin() + size), std::nullopt);
            epoch([&] {
                MPI_Get(back.data(), count, MPI_BYTE, target(), there, count, MPI_BYTE, window);
            });
            EXPECT_EQ(back.check(0, size, rank() + size), std::nullopt);
        }
    }

    std::int64_t fetch_and_add(int owner, std::size_t offset, std::int64_t amount) {
        std::int64_t old = -1;
        MPI_Fetch_and_op(&amount, &old, MPI_INT64_T, owner, at(owner, offset), MPI_SUM, window);
        MPI_Win_flush(owner, window);
        return old;
    }

    MPI_Win window = MPI_WIN_NULL;
    std::byte* base = nullptr;

  private:
    std::optional<Buffer> buffer_;
    std::vector<MPI_Aint> starts_;
    unsigned long before_ = 0;
};

/// For what only osc/vrdma promises.
using OwnWindow = Window;

}  // namespace vrdma::test
