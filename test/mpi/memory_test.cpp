// Memory as programs use it. A stale registration would send what the old pages held.
#include <sys/mman.h>
#include <sys/wait.h>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

constexpr std::size_t size = 256 * kib;
constexpr int writable = PROT_READ | PROT_WRITE;
constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;

/// Sends fresh contents from rank 0 to rank 1, and checks them.
void check_range(std::byte* data, std::size_t length) {
    static std::uint64_t seed = 0;
    ++seed;
    bench::fill_pattern({data, length}, rank() == 0 ? seed : 0);
    pass(data, length);
    EXPECT_TRUE(rank() != 1 || !bench::find_wrong_byte({data, length}, seed));
}

/// Has `change(address, length)` put new pages under all of a cached range, and under each third.
template <typename Change>
void check_with_new_pages(Change change) {
    const Buffer buffer(Place::host, 3 * size);
    check_range(buffer.data(), buffer.size());
    for (const auto& [offset, length] :
         {std::pair(0UL, 3 * size), {0, size}, {size, size}, {2 * size, size}}) {
        change(buffer.data() + offset, length);
        check_range(buffer.data(), buffer.size());
    }
}

unsigned long registrations_of_one_buffer() {
    return lane() == "verbs" && rank() < 2 ? 1 : 0;
}

TEST(Memory, ThatWasUnmappedAndMappedAgainIsNotTakenForTheOld) {
    check_with_new_pages([](std::byte* address, std::size_t length) {
        ASSERT_EQ(munmap(address, length), 0);
        ASSERT_EQ(mmap(address, length, writable, anonymous | MAP_FIXED, -1, 0), address);
    });
}

TEST(Memory, ThatWasMappedOverACachedRangeIsNotTakenForTheOld) {
    check_with_new_pages([](std::byte* address, std::size_t length) {
        ASSERT_EQ(mmap(address, length, writable, anonymous | MAP_FIXED, -1, 0), address);
    });
}

TEST(Memory, ThatWasMovedAwayByMremapIsNotTakenForTheOld) {
    check_with_new_pages([](std::byte* address, std::size_t length) {
        const Buffer elsewhere(Place::host, length);
        ASSERT_NE(mremap(address, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data()),
                  MAP_FAILED);
        ASSERT_EQ(mmap(address, length, writable, anonymous | MAP_FIXED, -1, 0), address);
    });
}

TEST(Memory, ThatMremapPutOverACachedRangeIsNotTakenForTheOld) {
    check_with_new_pages([](std::byte* address, std::size_t length) {
        void* other = mmap(nullptr, length, writable, anonymous, -1, 0);
        ASSERT_EQ(mremap(other, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address), address);
    });
}

TEST(Memory, ThatMadviseDroppedIsNotTakenForTheOld) {
    check_with_new_pages([](std::byte* address, std::size_t length) {
        ASSERT_EQ(madvise(address, length, MADV_DONTNEED), 0);
    });
}

TEST(Memory, StaysOursAcrossForkAndSystem) {
    const Buffer buffer(Place::host, size);
    check_range(buffer.data(), size);
    const std::byte first = *buffer.data();
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t child = fork();
    if (char go = 0; child == 0) {
        _exit(read(ends[0], &go, 1) == 1 && *buffer.data() == first ? 0 : 1);
    }
    check_range(buffer.data(), size);  // while the child shares the pages
    int status = -1;
    ASSERT_EQ(write(ends[1], "", 1), 1);
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(std::system("true"), 0);  // NOLINT(cert-env33-c): this is what is tested
    check_range(buffer.data(), size);
    check_range(buffer.data(), 100);
}

TEST(Memory, ThatIsReadOnlyCanBeSent) {
    Buffer buffer(Place::host, mib);
    if (rank() == 0) {
        buffer.fill(0, mib, 1);
        ASSERT_EQ(mprotect(buffer.data(), mib, PROT_READ), 0);
    }
    pass(buffer.data(), mib);
    EXPECT_TRUE(rank() > 1 || !buffer.check(0, mib, 1));
}

TEST(Memory, ThatIsBackedByAFileCanBeSentAndReceived) {
    std::string name = testing::TempDir() + "vrdma-XXXXXX";
    const int file = mkstemp(name.data());
    ASSERT_EQ(unlink(name.c_str()), 0);
    ASSERT_EQ(ftruncate(file, size), 0);
    for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
        void* mapped = mmap(nullptr, size, writable, sharing, file, 0);
        ASSERT_NE(mapped, MAP_FAILED);
        check_range(static_cast<std::byte*>(mapped), size);
        munmap(mapped, size);
    }
    close(file);
}

TEST(Memory, IsRegisteredOnceHoweverOftenItIsUsed) {
    const Buffer buffer(Place::host, size);
    const unsigned long before = read_variable("registrations");
    for (int i = 0; i < 10; ++i) {
        check_range(buffer.data(), size);
    }
    EXPECT_EQ(read_variable("registrations") - before, registrations_of_one_buffer());
}

TEST(Memory, FromAllocMemIsRegisteredOnceWhicheverPartsAreUsed) {
    std::byte* block = nullptr;
    MPI_Alloc_mem(10 * size, MPI_INFO_NULL, &block);
    const unsigned long before = read_variable("registrations");
    for (std::size_t part = 0; part < 10; ++part) {
        check_range(block + part * size, size);
    }
    EXPECT_EQ(read_variable("registrations") - before, registrations_of_one_buffer());
    MPI_Free_mem(block);
}

TEST(Huge, HostMessagesOfOver2And4GibArrive) {
    Buffer buffer(Place::host, 4100 * mib);
    for (const std::size_t length : {2050 * mib, buffer.size()}) {
        const auto count = static_cast<int>(length / 8);
        if (rank() == 0) {
            buffer.fill(0, length, length);
            MPI_Send(buffer.data(), count, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
        } else if (rank() == 1) {
            MPI_Recv(buffer.data(), count, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            EXPECT_EQ(buffer.check(0, length, length), std::nullopt);
        }
    }
}

}  // namespace
}  // namespace vrdma::test
