#include "memory/host_memory.hpp"

#include <sys/mman.h>

#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class KnownHostMemory : public testing::Test {
  protected:
    KnownHostMemory() {
        known.survey();
        known.rely_on_hooks(true);
    }

    static std::byte* map(std::size_t size, int kind = MAP_PRIVATE) {
        return static_cast<std::byte*>(
            mmap(nullptr, size, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS, -1, 0));
    }

    /// As the hook on munmap() does.
    void unmap(std::byte* pages, std::size_t size) {
        known.forget({to_wire(pages), to_wire(pages) + size});
        munmap(pages, size);
    }

    HostMemory known;
};

TEST_F(KnownHostMemory, HasTheStackAndTheVariablesUnasked) {
    static int variable = 1;
    EXPECT_TRUE(known.contains(&variable));
    EXPECT_TRUE(known.contains(__builtin_frame_address(0)));
    std::byte* pages = map(mib);
    EXPECT_FALSE(known.contains(pages));
    munmap(pages, mib);
}

TEST_F(KnownHostMemory, ForgetsAPageTheMomentThatItIsUnmapped) {
    for (int round = 0; round < 20; ++round) {
        std::byte* pages = map(mib);
        known.remember(pages + 100);
        ASSERT_TRUE(known.contains(pages + 8));
        EXPECT_FALSE(known.contains(pages + mib / 2)) << "of which the driver has said nothing";
        unmap(pages, mib);
        ASSERT_FALSE(known.contains(pages + 100));
    }
}

TEST_F(KnownHostMemory, RemembersNothingThatCouldGoUnseen) {
    std::byte* shared = map(mib, MAP_SHARED);
    known.remember(shared);
    EXPECT_FALSE(known.contains(shared));
    munmap(shared, mib);

    std::byte* pages = map(mib);
    mprotect(pages, 4 * kib, PROT_NONE);  // as the addresses are that CUDA has yet to hand out
    known.remember(pages);
    EXPECT_FALSE(known.contains(pages));

    mprotect(pages, 4 * kib, PROT_READ);
    known.rely_on_hooks(false);
    known.remember(pages);
    EXPECT_FALSE(known.contains(pages));
    munmap(pages, mib);
}

TEST_F(KnownHostMemory, TenTimesItsSizeInPagesAreAllForgotten) {
    constexpr std::size_t size = 80 * mib;
    std::byte* pages = map(size);
    for (std::size_t offset = 0; offset < size; offset += 4 * kib) {
        known.remember(pages + offset);
        ASSERT_TRUE(known.contains(pages + offset));
    }
    unmap(pages, size);
    for (std::size_t offset = 0; offset < size; offset += 4 * kib) {
        ASSERT_FALSE(known.contains(pages + offset));
    }
}

}  // namespace
}  // namespace vrdma::test
