// Device buffers in the calls that are neither messages nor reductions.
#include <unistd.h>

#include <numeric>

#include "mpi/gpu.hpp"

namespace vrdma::test {
namespace {

using Numbers = std::vector<long>;

Numbers numbers_in(const Buffer& buffer) {
    Numbers found(buffer.size() / sizeof(long));
    buffer.read(0, std::as_writable_bytes(std::span(found)));
    return found;
}

struct DeviceNumbers : Buffer {
    explicit DeviceNumbers(const Numbers& values) : Buffer(device, values.size() * sizeof(long)) {
        write(0, std::as_bytes(std::span(values)));
    }
};

TEST_F(Device, EachAccessTakesThemInAWindowThatMpiAllocates) {
    const int other = (rank() + 1) % ranks();
    for (const int count : {1, 100'000}) {
        for (const auto allocate : {MPI_Win_allocate, MPI_Win_allocate_shared}) {
            if (allocate == MPI_Win_allocate_shared && lane() != "shm") {
                continue;
            }
            long* base = nullptr;
            MPI_Win window = MPI_WIN_NULL;
            allocate(count * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD,
                     static_cast<void*>(&base), &window);
            const DeviceNumbers fives(Numbers(count, 5));
            const DeviceNumbers fifteen({15});
            const DeviceNumbers fetched{Numbers(count)};
            const DeviceNumbers swapped({0});
            const DeviceNumbers got{Numbers(count)};
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, other, 0, window);
            MPI_Put(fives.data(), count, MPI_LONG, other, 0, count, MPI_LONG, window);
            MPI_Win_flush(other, window);
            MPI_Accumulate(fives.data(), count, MPI_LONG, other, 0, count, MPI_LONG, MPI_SUM,
                           window);
            MPI_Get_accumulate(fives.data(), count, MPI_LONG, fetched.data(), count, MPI_LONG,
                               other, 0, count, MPI_LONG, MPI_SUM, window);
            MPI_Compare_and_swap(fives.data(), fifteen.data(), swapped.data(), MPI_LONG, other, 0,
                                 window);
            MPI_Win_flush(other, window);
            MPI_Get(got.data(), count, MPI_LONG, other, 0, count, MPI_LONG, window);
            MPI_Win_unlock(other, window);
            Numbers expected(count, 15);
            expected[0] = 5;
            EXPECT_EQ(numbers_in(fetched), Numbers(count, 10));
            EXPECT_EQ(numbers_in(swapped), Numbers{15});
            EXPECT_EQ(numbers_in(got), expected);
            MPI_Win_free(&window);
        }
    }
}

TEST_F(Device, GathersScattersAndExchangesInPlaceTakeThem) {
    Numbers numbers(ranks());
    std::iota(numbers.begin(), numbers.end(), 0);
    for (const bool blocks : {true, false}) {
        const auto call = [&](auto blocking, auto nonblocking, auto... arguments) {
            MPI_Request request = MPI_REQUEST_NULL;
            blocks ? blocking(arguments..., MPI_COMM_WORLD)
                   : nonblocking(arguments..., MPI_COMM_WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        };
        const DeviceNumbers mine({rank()});
        const DeviceNumbers all{Numbers(ranks())};
        const DeviceNumbers back({-1});
        call(MPI_Gather, MPI_Igather, mine.data(), 1, MPI_LONG, all.data(), 1, MPI_LONG, 0);
        EXPECT_TRUE(rank() != 0 || numbers_in(all) == numbers);
        call(MPI_Scatter, MPI_Iscatter, all.data(), 1, MPI_LONG, back.data(), 1, MPI_LONG, 0);
        EXPECT_EQ(numbers_in(back), Numbers{rank()});
        const DeviceNumbers each(Numbers(ranks(), rank()));
        call(MPI_Alltoall, MPI_Ialltoall, MPI_IN_PLACE, 1, MPI_LONG, each.data(), 1, MPI_LONG);
        EXPECT_EQ(numbers_in(each), numbers);
    }
    const DeviceNumbers passed({rank()});
    const int previous = (rank() + ranks() - 1) % ranks();
    MPI_Sendrecv_replace(passed.data(), 1, MPI_LONG, (rank() + 1) % ranks(), 0, previous, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EXPECT_EQ(numbers_in(passed), Numbers{previous});
}

TEST_F(Device, AFileIsWrittenFromThemAndReadIntoThem) {
    const std::string name = testing::TempDir() + "vrdma-test-" + std::to_string(getpid());
    const DeviceNumbers out({1, 2, rank()});
    const DeviceNumbers in{Numbers(3)};
    MPI_File file = MPI_FILE_NULL;
    ASSERT_EQ(MPI_File_open(MPI_COMM_SELF, name.c_str(),
                            MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE,
                            MPI_INFO_NULL, &file),
              MPI_SUCCESS);
    MPI_File_write_at(file, 0, out.data(), 3, MPI_LONG, MPI_STATUS_IGNORE);
    MPI_File_read_at_all(file, 0, in.data(), 3, MPI_LONG, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    EXPECT_EQ(numbers_in(in), numbers_in(out));
}

/// NVIDIA's driver will not let a kernel touch a mapping that a userfaultfd watches.
using Unwatching = Counted;
TEST_F(Unwatching, NoMappingIsWatchedWithoutVerbsOrWhereTheGpuUsesHmm) {
    constexpr int pageable_memory_access = 88;
    reinterpret_cast<decltype(&standin_set_attribute)>(cuda::find("standin_set_attribute"))(
        pageable_memory_access, lane() == "verbs" ? 1 : 0);
    Buffer buffer(host, mib);
    for (int round = 0; round < 3; ++round) {
        check_pass(buffer, 0, mib);
    }

    EXPECT_EQ(thread_status("vrdma-pages", "Pid"), "");
}

}  // namespace
}  // namespace vrdma::test
