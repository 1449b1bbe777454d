// What the kernel tells of pages that raw system calls take away.
#include "memory/page_watcher.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class Pages : public testing::Test {
  protected:
    static constexpr std::size_t size = 256 * kib;

    static AddressRange range_at(void* start) { return {to_wire(start), to_wire(start) + size}; }
    static void* map(void* where = nullptr, int kind = MAP_PRIVATE) {
        return mmap(where, size, PROT_READ | PROT_WRITE,
                    kind | MAP_ANONYMOUS | (where != nullptr ? MAP_FIXED : 0), -1, 0);
    }
    /// Whether `change` is heard of, for new pages that are being watched.
    bool hears_of(const std::function<void(void*)>& change) {
        void* pages = map();
        watched = to_wire(pages);
        EXPECT_TRUE(watcher->watch(range_at(pages)) && watcher->settle());
        heard = false;
        change(pages);
        return watcher->settle() && heard;
    }

    std::atomic<std::uint64_t> watched = 0;
    std::atomic<bool> heard = false;
    std::optional<PageWatcher> watcher{[this](AddressRange pages) {
        heard = heard || pages.overlaps({watched, watched + size});
    }};
};

TEST_F(Pages, EachRawSystemCallThatReplacesThemIsHeardOf) {
    for (int round = 0; round < 100; ++round) {
        ASSERT_TRUE(hears_of([](void* at) { syscall(SYS_madvise, at, size, MADV_DONTNEED); }));
        ASSERT_TRUE(hears_of([](void* at) { syscall(SYS_munmap, at, size); }));
        ASSERT_TRUE(hears_of([](void* at) { map(at); }));
        ASSERT_TRUE(hears_of([](void* at) {
            syscall(SYS_mremap, at, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, map());
        }));
        ASSERT_FALSE(hears_of([](void* at) { std::memset(at, 1, size); }));
    }
}

TEST_F(Pages, ThatAnotherThreadUnmapsAreHeardOfAsSoonAsTheirAddressIsFree) {
    for (int round = 0; round < 200; ++round) {
        std::jthread other;
        ASSERT_TRUE(hears_of([&](void* at) {
            other = std::jthread([at] { syscall(SYS_munmap, at, size); });
            while (msync(at, size, MS_ASYNC) == 0) {
            }
        }));
    }
}

TEST_F(Pages, ThatAreSharedAreNotWatched) {
    EXPECT_FALSE(watcher->watch(range_at(map(nullptr, MAP_SHARED))));
}

TEST_F(Pages, CanBeUnmappedOnceTheWatchHasEndedThoughAChildHasItsDescriptor) {
    void* pages = map();
    ASSERT_TRUE(watcher->watch(range_at(pages)));
    const pid_t child = fork();
    if (child == 0) {
        sleep(20);
        _exit(0);
    }
    watcher.reset();
    EXPECT_EQ(munmap(pages, size), 0);
    EXPECT_EQ(waitpid(child, nullptr, WNOHANG), 0) << "munmap() waited for the child";
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace vrdma::test
