// One-sided communication. Each rank works on the window of the rank half-way round, which across
// two nodes is on the other.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <numeric>
#include <set>
#include <thread>

#include "bench/cuda.hpp"
#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

enum class Flavour : std::uint8_t { created, allocated, dynamic, device };

/// Some words, and then a block for each of a short and a long transfer.
constexpr std::size_t words = 64;
constexpr std::array blocks{std::pair(words, 101UL), std::pair(words + 101, 300 * kib)};
constexpr std::size_t window_size = 400 * kib;

int target() {
    return (rank() + ranks() / 2) % ranks();
}

int origin() {
    return (rank() + ranks() - ranks() / 2) % ranks();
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
        // On one node, Open MPI maps allocated windows into every rank.
        if (lane() == "verbs" || (lane() == "shm" && GetParam() != Flavour::allocated)) {
            EXPECT_GT(crossed, 0U) << "vrdma was bypassed";
        }
        if (GetParam() == Flavour::dynamic) {
            MPI_Win_detach(window, base);
        }
        MPI_Win_free(&window);
    }

    [[nodiscard]] MPI_Aint at(int owner, std::size_t offset) const {
        return starts_[owner] + offset;
    }

    /// `epoch(work)` opens an epoch on target(), runs `work`, and closes it for both sides.
    template <typename Epoch>
    void put_and_get(Epoch epoch) {
        for (const auto& [offset, size] : blocks) {
            const Place place = GetParam() == Flavour::device ? Place::device : Place::host;
            Buffer out(place, size);
            const Buffer back(place, size);
            const auto count = static_cast<int>(size);
            const MPI_Aint there = at(target(), offset);
            out.fill(0, size, rank() + size);
            epoch([&] {
                MPI_Put(out.data(), count, MPI_BYTE, target(), there, count, MPI_BYTE, window);
            });
            EXPECT_EQ(GetParam() == Flavour::allocated
                          ? bench::find_wrong_byte({base + offset, size}, origin() + size)
                          : buffer_->check(offset, size, origin() + size),
                      std::nullopt);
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

std::string name_of(const testing::TestParamInfo<Flavour>& info) {
    return std::array{"created", "allocated", "dynamic", "device"}[static_cast<int>(info.param)];
}

const auto host_flavours = testing::Values(Flavour::created, Flavour::allocated, Flavour::dynamic);
INSTANTIATE_TEST_SUITE_P(Host, Window, host_flavours, name_of);
INSTANTIATE_TEST_SUITE_P(Device, Window, testing::Values(Flavour::device), name_of);

TEST_P(Window, MovesDataBetweenFences) {
    put_and_get([&](auto work) {
        MPI_Win_fence(0, window);
        work();
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    });
}

TEST_P(Window, MovesDataFromPostAndStartToCompleteAndWait) {
    std::array<MPI_Group, 3> groups{};
    const std::array members{origin(), target()};
    MPI_Comm_group(MPI_COMM_WORLD, &groups[2]);
    for (const int i : {0, 1}) {
        MPI_Group_incl(groups[2], 1, &members[i], &groups[i]);
    }
    put_and_get([&](auto work) {
        MPI_Win_post(groups[0], 0, window);
        MPI_Win_start(groups[1], 0, window);
        work();
        MPI_Win_complete(window);
        MPI_Win_wait(window);
    });
    for (MPI_Group& group : groups) {
        MPI_Group_free(&group);
    }
}

TEST_P(Window, MovesDataUnderLocks) {
    for (const int kind : {MPI_LOCK_EXCLUSIVE, MPI_LOCK_SHARED}) {
        put_and_get([&](auto work) {
            MPI_Win_lock(kind, target(), 0, window);
            work();
            MPI_Win_unlock(target(), window);
            MPI_Barrier(MPI_COMM_WORLD);
        });
    }
}

TEST_P(Window, ACounterThatAllRanksHitAtOnceLosesNoUpdate) {
    const int owner = ranks() - 1;
    // Open MPI can compare and swap in a rank's own window with the CPU, wherever that lies.
    const bool takes_part = rank() != owner || GetParam() != Flavour::device;
    constexpr int hits = 30;
    std::vector<std::int64_t> seen(static_cast<std::size_t>(hits) * ranks(), -1);
    MPI_Win_lock_all(0, window);
    for (int i = 0; takes_part && i < hits; ++i) {
        seen[rank() * hits + i] = fetch_and_add(owner, 0, 1);
        for (std::int64_t guess = -1, old = 0; old != guess;) {
            guess = old;
            const std::int64_t next = guess + 1;
            MPI_Compare_and_swap(&next, &guess, &old, MPI_INT64_T, owner, at(owner, 8), window);
            MPI_Win_flush(owner, window);
        }
    }
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, seen.data(), hits, MPI_INT64_T, MPI_COMM_WORLD);
    std::erase(seen, -1);
    EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), seen.size());
    for (const std::size_t offset : {0, 8}) {
        if (rank() == 0) {
            EXPECT_EQ(fetch_and_add(owner, offset, 0), std::ssize(seen)) << "at offset " << offset;
        }
    }
    MPI_Win_unlock_all(window);
}

TEST_P(Window, AccumulatesWhatNoDeviceHasAnOperationFor) {
    const std::array<std::int32_t, 2> integers{5, rank() + 7};
    const std::int64_t large = 1000;
    const double real = 0.25;
    struct {
        std::array<std::int32_t, 2> integers;
        std::int64_t large;
        double real;
    } found{};
    MPI_Win_lock(MPI_LOCK_SHARED, target(), 0, window);
    for (int i = 0; i < 2; ++i) {
        MPI_Accumulate(integers.data(), 2, MPI_INT32_T, target(), at(target(), 0), 2, MPI_INT32_T,
                       MPI_SUM, window);
        MPI_Accumulate(&large, 1, MPI_INT64_T, target(), at(target(), 8), 1, MPI_INT64_T, MPI_MAX,
                       window);
        MPI_Accumulate(&real, 1, MPI_DOUBLE, target(), at(target(), 16), 1, MPI_DOUBLE, MPI_SUM,
                       window);
    }
    MPI_Win_flush(target(), window);
    MPI_Get(&found, sizeof found, MPI_BYTE, target(), at(target(), 0), sizeof found, MPI_BYTE,
            window);
    MPI_Win_unlock(target(), window);
    EXPECT_EQ(found.integers, (std::array{10, 2 * rank() + 14}));
    EXPECT_EQ(found.large, large);
    EXPECT_EQ(found.real, 0.5);
}

/// For four ranks on two nodes. Rank 1 has yet to talk to rank 2, which holds its node's locks.
using Passive = Window;
INSTANTIATE_TEST_SUITE_P(Verbs, Passive, host_flavours, name_of);

TEST_P(Passive, NeitherTheTargetNorItsNodesFirstRankNeedCallMpi) {
    const auto* flag = reinterpret_cast<volatile std::int64_t*>(base);
    if (rank() >= 2) {
        for (int waits = 0; *flag == 0; ++waits) {
            ASSERT_LT(waits, 6000) << "the origin is stuck";
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    } else if (rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));  // for both to leave MPI
        const unsigned long connections = read_variable("connections");
        for (const int owner : {3, 2}) {
            const Buffer block(Place::host, 100 * kib);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window);
            MPI_Put(block.data(), 100 * kib, MPI_BYTE, owner, at(owner, words), 100 * kib, MPI_BYTE,
                    window);
            EXPECT_EQ(fetch_and_add(owner, 8, 5), 0);
            EXPECT_EQ(fetch_and_add(owner, 8, 0), 5);
            fetch_and_add(owner, 0, 1);
            MPI_Win_unlock(owner, window);
        }
        std::printf("%lu connections were first made meanwhile\n",
                    read_variable("connections") - connections);
    }
}

/// A word whose first read sets `words[1]`, and then blocks until `words[0]` is no longer zero.
class BlockingWord {
  public:
    BlockingWord(std::int64_t value, volatile std::int64_t* shared) {
        words_ = shared;
        page_ = mmap(nullptr, getpagesize(), PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *static_cast<std::int64_t*>(page_) = value;
        mprotect(page_, getpagesize(), PROT_NONE);
        struct sigaction action {};
        action.sa_handler = block;
        sigaction(SIGSEGV, &action, &previous_);
    }
    ~BlockingWord() {
        sigaction(SIGSEGV, &previous_, nullptr);
        munmap(page_, getpagesize());
    }
    BlockingWord(const BlockingWord&) = delete;
    BlockingWord& operator=(const BlockingWord&) = delete;

    [[nodiscard]] static const void* address() { return page_; }

  private:
    static void block(int /*signal*/) {
        for (words_[1] = 1; words_[0] == 0;) {
            usleep(1000);
        }
        mprotect(page_, getpagesize(), PROT_READ);
    }

    static inline volatile std::int64_t* words_ = nullptr;
    static inline void* page_ = nullptr;
    struct sigaction previous_ {};
};

/// For two ranks, each alone on its node.
using LoneOwner = Window;
INSTANTIATE_TEST_SUITE_P(Verbs, LoneOwner, host_flavours, name_of);

// A CPU that compares and then swaps reads the new value between the two steps.
TEST_P(LoneOwner, LosesACompareAndSwapThatAPeerWinsMeanwhile) {
    constexpr int owner = 0;
    constexpr std::int64_t unlocked = 0;
    constexpr std::int64_t by_owner = 1;
    constexpr std::int64_t by_peer = 2;
    auto* const shared = reinterpret_cast<volatile std::int64_t*>(base);
    std::int64_t old = -1;
    MPI_Win_lock_all(0, window);
    if (rank() == owner) {
        const BlockingWord mine(by_owner, shared);
        MPI_Compare_and_swap(BlockingWord::address(), &unlocked, &old, MPI_INT64_T, owner,
                             at(owner, 0), window);
        MPI_Win_flush(owner, window);
        EXPECT_EQ(old, by_peer);
        EXPECT_EQ(std::int64_t{shared[0]}, by_peer);
    } else {
        for (std::int64_t blocked = 0; blocked == 0;) {
            MPI_Get(&blocked, 1, MPI_INT64_T, owner, at(owner, 8), 1, MPI_INT64_T, window);
            MPI_Win_flush(owner, window);
        }
        MPI_Compare_and_swap(&by_peer, &unlocked, &old, MPI_INT64_T, owner, at(owner, 0), window);
        MPI_Win_flush(owner, window);
        EXPECT_EQ(old, unlocked);
    }
    MPI_Win_unlock_all(window);
}

}  // namespace
}  // namespace vrdma::test
