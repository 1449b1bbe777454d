// The cache's own logic. test/mpi/memory_test.cpp has it with Open MPI's hooks, on Soft-RoCE.
#include "memory/registration_cache.hpp"

#include <sys/mman.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "memory/hmm.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class Registrations : public testing::Test {
  protected:
    static constexpr std::size_t page = 64 * kib;  // or a whole number of them

    Registrations() { cache.start_keeping(false); }

    PinCache::Entry acquire(std::size_t first, std::size_t count) {
        return cache.acquire(memory.data() + first * page, count * page, Access::remote_read,
                             all_rails);
    }
    /// Returns whether it was a hit.
    bool use(std::size_t first, std::size_t count) {
        const std::uint64_t misses = rank.counters.host_cache.misses;
        cache.release(acquire(first, count));
        return rank.counters.host_cache.misses == misses;
    }
    void invalidate(std::size_t first, std::size_t count) {
        const std::uint64_t start = to_wire(memory.data()) + first * page;
        cache.invalidate({start, start + count * page});
    }
    [[nodiscard]] std::size_t pinned() const { return rank.registry.pinned() - pinned_at_first; }

    Rank rank{1, settings_for("verbs")};
    const std::size_t pinned_at_first = rank.registry.pinned();
    Buffer memory{Place::host, 400 * page};
    RegistrationCache cache{rank.registry, rank.counters, 300 * page};
};

TEST_F(Registrations, OneServesAnyPartOfItselfAndOnlyItsKindOfAccess) {
    EXPECT_FALSE(use(2, 4));
    EXPECT_TRUE(use(3, 2));
    EXPECT_FALSE(use(5, 2));
    EXPECT_TRUE(use(2, 4));
    cache.release(cache.acquire(memory.data() + 2 * page, page, Access::remote_write, all_rails));
    EXPECT_EQ(rank.counters.host_cache.misses, 3);
}

TEST_F(Registrations, InvalidationDropsJustThoseThatItTouches) {
    for (const std::size_t first : {0, 3, 6, 9}) {
        use(first, 3);
    }
    invalidate(5, 2);
    EXPECT_TRUE(use(0, 3));
    EXPECT_TRUE(use(9, 3));
    EXPECT_FALSE(use(3, 3));
    EXPECT_FALSE(use(6, 3));
}

TEST_F(Registrations, OneInUseOutlivesItsInvalidationButServesNoOtherTransfer) {
    const PinCache::Entry entry = acquire(0, 3);
    invalidate(0, 1);
    cache.sweep();
    EXPECT_GT(pinned(), 0);
    EXPECT_FALSE(use(2, 1));
    invalidate(2, 1);
    cache.release(entry);
    cache.sweep();
    EXPECT_EQ(pinned(), 0);
}

TEST_F(Registrations, NoInvalidationIsLostHoweverManyComeBetweenSweeps) {
    for (std::size_t first = 0; first < 400; first += 2) {
        use(first, 1);
    }
    for (std::size_t first = 0; first < 400; first += 2) {
        invalidate(first, 1);
    }
    cache.sweep();
    EXPECT_EQ(pinned(), 0);
}

TEST_F(Registrations, IdleOnesMakeRoomOldestFirst) {
    use(0, 1);
    use(1, 1);
    rank.registry.set_limit(rank.registry.pinned());
    use(0, 1);
    use(2, 1);
    EXPECT_TRUE(use(0, 1));
    EXPECT_FALSE(use(1, 1));
}

TEST_F(Registrations, OverlappingOnesAreMerged) {
    for (std::size_t first = 0; first < 22; ++first) {
        use(first, 4);
    }
    EXPECT_EQ(pinned(), 25 * page);
    for (std::size_t first = 22; first < 200; ++first) {
        use(first, 4);
    }
    EXPECT_LT(pinned(), 250 * page);
}

TEST_F(Registrations, IdleOnesAreCappedWhereNothingElseLimitsThem) {
    for (std::size_t first = 0; first < 400; first += 50) {
        use(first, 50);
    }
    EXPECT_EQ(pinned(), 300 * page);
    EXPECT_TRUE(use(350, 50));
}

TEST_F(Registrations, AMediumBufferIsWorthOneWhenItIsSeenAgainAndCanBeKept) {
    EXPECT_TRUE(cache.is_worth_pinning(memory.data(), 3 * page));
    EXPECT_FALSE(cache.is_worth_pinning(memory.data(), page));
    EXPECT_TRUE(cache.is_worth_pinning(memory.data(), page));
    ASSERT_NE(mmap(memory.data(), page, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              MAP_FAILED);
    use(1, 1);
    EXPECT_FALSE(cache.is_worth_pinning(memory.data(), page));
}

TEST_F(Registrations, TheListOfMappingsIsReadOnceForEach) {
    const auto reads_so_far = [] {
        std::ifstream io("/proc/thread-self/io");
        std::uint64_t bytes = 0;
        io.ignore(10, ':') >> bytes;
        return bytes;
    };
    ASSERT_NE(mmap(memory.data(), 50 * page, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              MAP_FAILED);
    use(0, 1);
    use(50, 1);
    const std::uint64_t before = reads_so_far();
    for (std::size_t first = 1; first < 50; ++first) {
        EXPECT_FALSE(use(first, 1));
        EXPECT_FALSE(use(50 + first, 1));
    }
    EXPECT_GT(before, 0U);
    EXPECT_LT(reads_so_far() - before, 4 * kib);
}

TEST_F(Registrations, NoIdleOneIsLeftWhenTheProgramForks) {
    cache.empty_before_forks(rank.transport.lock());
    use(0, 1);
    const pid_t child = fork();
    if (child == 0) {
        _exit(0);
    }
    ASSERT_EQ(waitpid(child, nullptr, 0), child);
    EXPECT_EQ(pinned(), 0);
}

std::array<std::byte, 100 * kib> variable;

bool is_private(const void* start, std::size_t size) {
    return is_private_memory({to_wire(start), to_wire(start) + size});
}

TEST(Mappings, OnlyAnonymousMemoryAndTheProgramsOwnVariablesArePrivate) {
    constexpr std::size_t size = 64 * kib;
    const Buffer anonymous(Place::host, 3 * size);
    const std::vector<std::byte> heap(size);
    EXPECT_TRUE(is_private(anonymous.data(), anonymous.size()));
    EXPECT_TRUE(is_private(heap.data(), size));
    EXPECT_TRUE(is_private(variable.data(), variable.size()));
    EXPECT_FALSE(is_private(stdin, 1)) << "the C library's";

    const int file = memfd_create("vrdma", 0);
    ASSERT_EQ(ftruncate(file, size), 0);
    for (const int flags : {MAP_SHARED, MAP_PRIVATE, MAP_SHARED | MAP_ANONYMOUS}) {
        ASSERT_NE(mmap(anonymous.data() + size, size, PROT_READ, flags | MAP_FIXED, file, 0),
                  MAP_FAILED);
        EXPECT_FALSE(is_private(anonymous.data(), anonymous.size())) << flags;
        EXPECT_TRUE(is_private(anonymous.data(), size));
    }
    close(file);
}

TEST_F(Registrations, AChildThatIsForkedWhileAnotherThreadFreesMemoryCanFreeItsOwn) {
    use(0, 4);
    std::atomic<bool> is_over = false;
    std::thread freeing([&] {
        while (!is_over) {
            invalidate(8, 1);
        }
    });
    int status = 0;
    for (int forks = 0; forks < 50 && status == 0; ++forks) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(5);
            invalidate(8, 1);
            _exit(0);
        }
        waitpid(child, &status, 0);
    }
    is_over = true;
    freeing.join();
    EXPECT_EQ(status, 0);
}

TEST(Hmm, IsSuspectedWhereNvidiasOpenModulesHaveItOnUntilTheDriverCanSay) {
    const std::filesystem::path root = testing::TempDir() + "hmm" + std::to_string(getpid());
    const auto write = [&](const char* file, const char* line) {
        std::filesystem::create_directories((root / file).parent_path());
        std::ofstream(root / file) << line << '\n';
    };
    EXPECT_FALSE(may_use_hmm(nullptr, root));
    write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54");
    EXPECT_FALSE(may_use_hmm(nullptr, root));
    write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64");
    EXPECT_TRUE(may_use_hmm(nullptr, root));
    write("sys/module/nvidia_uvm/parameters/uvm_disable_hmm", "Y");
    EXPECT_FALSE(may_use_hmm(nullptr, root));
    std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace vrdma::test
