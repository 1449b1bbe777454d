// Device buffers with gaps.
#include <algorithm>
#include <list>
#include <thread>

#include "mpi/gpu.hpp"

namespace vrdma::test {
namespace {

/// A datatype, and a device buffer for `count` of it that holds a pattern.
class Strided {
  public:
    Strided(MPI_Datatype its_type, int its_count, std::uint64_t seed)
        : type(its_type), count(its_count), buffer(device, span_of(type, count)) {
        buffer.fill(0, buffer.size(), seed);
    }

    /// Against what Open MPI's own packing makes of the same patterns in host memory.
    void expect_received(std::uint64_t sender_seed, std::uint64_t own_seed) const {
        std::vector<std::byte> sent(buffer.size());
        std::vector<std::byte> expected(buffer.size());
        std::vector<std::byte> found(buffer.size());
        bench::fill_pattern(sent, sender_seed);
        bench::fill_pattern(expected, own_seed);
        const int room = static_cast<int>(found.size());
        int position = 0;
        MPI_Pack(sent.data(), count, type, found.data(), room, &position, MPI_COMM_SELF);
        position = 0;
        MPI_Unpack(found.data(), room, &position, expected.data(), count, type, MPI_COMM_SELF);
        buffer.read(0, found);
        EXPECT_TRUE(found == expected);
    }

    MPI_Datatype type;
    int count;
    Buffer buffer;

  private:
    static std::size_t span_of(MPI_Datatype& type, int count) {
        MPI_Type_commit(&type);
        MPI_Aint start = 0;
        MPI_Aint extent = 0;
        MPI_Type_get_extent(type, &start, &extent);
        return start + extent * count;
    }
};

MPI_Datatype vector_of(int rows, int words) {
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_vector(rows, words, words + 3, MPI_DOUBLE, &type);
    return type;
}

/// Blocks in allocations of their own, and the datatype of their addresses, for MPI_BOTTOM.
class Scattered {
  public:
    Scattered(const std::vector<Place>& places, std::size_t size, std::uint64_t seed) {
        std::vector<MPI_Aint> addresses;
        for (const Place place : places) {
            blocks_.emplace_back(place, size).fill(0, size, seed++);
            MPI_Get_address(blocks_.back().data(), &addresses.emplace_back());
        }
        MPI_Type_create_hindexed_block(static_cast<int>(places.size()), static_cast<int>(size),
                                       addresses.data(), MPI_BYTE, &type);
        MPI_Type_commit(&type);
    }
    Scattered(const Scattered&) = delete;
    Scattered& operator=(const Scattered&) = delete;
    ~Scattered() { MPI_Type_free(&type); }

    [[nodiscard]] bool holds(std::uint64_t seed) const {
        return std::ranges::none_of(blocks_, [&](const Buffer& block) {
            return block.check(0, block.size(), seed++).has_value();
        });
    }

    MPI_Datatype type = MPI_DATATYPE_NULL;

  private:
    std::list<Buffer> blocks_;
};

/// A face of a box, two cells thick across its fastest dimension.
MPI_Datatype subarray_of(int side) {
    const std::array sizes{side, side, 16};
    const std::array face{side, side, 2};
    const std::array starts{0, 0, 5};
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_create_subarray(3, sizes.data(), face.data(), starts.data(), MPI_ORDER_C, MPI_FLOAT,
                             &type);
    return type;
}

MPI_Datatype indexed_of(int rows, bool regular) {
    std::vector<int> lengths(rows);
    std::vector<int> starts(rows);
    for (int row = 0; row < rows; ++row) {
        lengths[row] = regular ? 7 : 1 + row / 3 % 7;
        starts[row] = 12 * (regular || row % 50 > 1 ? row : row ^ 1);  // some run backwards
    }
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_indexed(rows, lengths.data(), starts.data(), MPI_INT, &type);
    return type;
}

void exchange(const Strided& message, Send send = MPI_Send) {
    if (rank() == 0) {
        send(message.buffer.data(), message.count, message.type, 1, 0, MPI_COMM_WORLD);
    } else if (rank() == 1) {
        MPI_Recv(message.buffer.data(), message.count, message.type, 0, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    }
}

using DeviceStrided = Device;

TEST_F(DeviceStrided, EveryShapeArrivesAndLeavesItsGapsAlone) {
    for (const int rows : {2, 100, 10'000}) {
        for (MPI_Datatype type :
             {vector_of(rows, 1), vector_of(rows, 33), subarray_of(rows / 100 + 2),
              indexed_of(rows, true), indexed_of(rows, false)}) {
            const Strided message(type, rows < 1000 ? 3 : 1, rank());
            exchange(message, rows == 100 ? MPI_Ssend : MPI_Send);
            if (rank() == 1) {
                message.expect_received(0, 1);
            }
            MPI_Type_free(&type);
        }
    }
}

TEST_F(DeviceStrided, ManyMessagesAtOnceArrive) {
    std::list<Strided> messages;
    std::vector<MPI_Request> requests;
    for (int i = 0; i < 20; ++i) {
        const Strided& message = messages.emplace_back(vector_of(3000, 10), 1, 2 * i + rank());
        if (rank() == 0) {
            MPI_Isend(message.buffer.data(), 1, message.type, 1, 0, MPI_COMM_WORLD,
                      &requests.emplace_back());
        } else if (rank() == 1) {
            MPI_Irecv(message.buffer.data(), 1, message.type, 0, 0, MPI_COMM_WORLD,
                      &requests.emplace_back());
        }
    }
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    for (int seed = 0; rank() == 1 && !messages.empty(); messages.pop_front(), seed += 2) {
        messages.front().expect_received(seed, seed + 1);
    }
}

TEST_F(DeviceStrided, RowsInSeparateAllocationsArrive) {
    constexpr int width = 512;
    std::list<Buffer> rows;
    std::vector<MPI_Aint> addresses;
    for (std::uint64_t row = 0; row < 4; ++row) {
        rows.emplace_back(device, width).fill(0, width, rank() == 0 ? row : 9);
        addresses.push_back(rows.back().data() - rows.front().data());
    }
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_create_hindexed_block(4, width, addresses.data(), MPI_BYTE, &type);
    MPI_Type_commit(&type);
    MPI_Bcast(rows.front().data(), 1, type, 0, MPI_COMM_WORLD);
    for (std::uint64_t row = 0; !rows.empty(); rows.pop_front()) {
        EXPECT_EQ(rows.front().check(0, width, row++), std::nullopt);
    }
}

TEST_F(DeviceStrided, AReceiveThatIsTooShortStillGetsWhatFits) {
    const Strided message(vector_of(rank() == 0 ? 20 : 10, 4), 1, rank());
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank() == 1) {
        MPI_Irecv(message.buffer.data(), 1, message.type, 0, 0, MPI_COMM_WORLD, &request);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank() == 0) {
        exchange(message);
    } else if (rank() == 1) {
        EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
        message.expect_received(0, 1);
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

using CountedStrided = Counted;

TEST_F(CountedStrided, SixteenThousandRowsTakeAFewCopies) {
    constexpr int rows = 16'384;
    for (MPI_Datatype type : {vector_of(rows, 1), vector_of(rows, lane() == "shm" ? 512 : 16),
                              subarray_of(128), indexed_of(rows, true)}) {
        const Strided message(type, 1, rank());
        int size = 0;
        MPI_Type_size(message.type, &size);
        if (size == 8 * rows) {
            exchange(message);  // which loads the kernel
        }
        reset();
        exchange(message);
        const StandinCounts seen = counts();
        const std::uint64_t copies = seen.copies_to_host + seen.copies_to_device;
        std::printf("rank %d: rows of %d bytes: %lu copies, %lu waits\n", rank(), size / rows,
                    copies, seen.waits);
        EXPECT_LE(copies, 200U);
        EXPECT_EQ(seen.waits, 0U);
        EXPECT_EQ(seen.unpinned_bytes, 0U);
        if (rank() == 1) {
            message.expect_received(0, 1);
        }
    }
}

TEST_F(CountedStrided, ShortMessagesTakeOneCopyEvenWhenTheyHaveToWait) {
    constexpr std::uint64_t count = 400;  // more than a ring or a window holds
    const Strided message(vector_of(1000, 1), 1, rank());
    std::vector<MPI_Request> requests(count);
    exchange(message);
    reset();
    if (rank() == 0) {
        for (MPI_Request& request : requests) {
            MPI_Isend(message.buffer.data(), 1, message.type, 1, 0, MPI_COMM_WORLD, &request);
        }
        MPI_Waitall(count, requests.data(), MPI_STATUSES_IGNORE);
        EXPECT_EQ(counts().copies_to_host, count);
        return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    for (std::uint64_t i = 0; i < count; ++i) {
        exchange(message);
    }
    message.expect_received(0, 1);
}

TEST_F(DeviceStrided, ADatatypeOfAddressesIsSentReceivedAndPackedFromMpiBottom) {
    for (const std::vector<Place>& places : {std::vector{device},
                                             {device, device, device},
                                             {host, device, host},
                                             {device, host},
                                             {host, host}}) {
        for (const std::size_t size : {100UL, 40 * kib}) {
            const Scattered data(places, size, 10 * rank());
            if (rank() == 0) {
                MPI_Send(MPI_BOTTOM, 1, data.type, 1, 0, MPI_COMM_WORLD);
            } else if (rank() == 1) {
                MPI_Recv(MPI_BOTTOM, 1, data.type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                EXPECT_TRUE(data.holds(0)) << places.size() << " blocks of " << size;
            }
            const Scattered copy(places, size, 100);
            std::vector<std::byte> packed(places.size() * size);
            const int room = static_cast<int>(packed.size());
            int position = 0;
            MPI_Pack(MPI_BOTTOM, 1, data.type, packed.data(), room, &position, MPI_COMM_SELF);
            position = 0;
            MPI_Unpack(packed.data(), room, &position, MPI_BOTTOM, 1, copy.type, MPI_COMM_SELF);
            EXPECT_TRUE(copy.holds(rank() < 2 ? 0 : 10 * rank()));
        }
    }
}

}  // namespace
}  // namespace vrdma::test
