#include "mpi/job.hpp"

#include <list>

#include "parsing/text.hpp"

namespace vrdma::test {

int rank() {
    int number = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &number);
    return number;
}

int ranks() {
    int count = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    return count;
}

std::string lane() {
    const char* name = std::getenv("VRDMA_TEST_LANE");
    return name != nullptr ? name : "shm";
}

bool under_own_pml() {
    return bench::read_parameter("pml") == "vrdma";
}

std::size_t parameter(const std::string& name) {
    const std::string text = bench::read_parameter("btl_vrdma_" + name).value();
    return parsing::parse_size(text, 0, SIZE_MAX).value();
}

std::vector<std::size_t> sizes_around_thresholds() {
    const std::size_t match_header = under_own_pml() ? 12 : 14;
    const std::size_t eager = parameter("eager_limit");
    const std::size_t chunk = parameter("pipeline_chunk_size");
    std::vector<std::size_t> sizes;
    for (const std::size_t edge :
         {1UL,
          24 - match_header,                // half a cache line of a ring
          56 - match_header,                // a whole one
          212 - match_header,               // an inline send
          248 - match_header,               // the smallest send buffer
          under_own_pml() ? 4 * kib : 256,  // the first piece, or ob1's short path
          4216 - match_header,              // the middle send buffer
          32 * kib,                         // a shared copy
          64 * kib,                         // the smallest piece
          chunk, chunk * parameter("pipeline_depth")}) {
        sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
    }
    // ob1 keeps back room for its largest header, whose size depends on the release.
    for (const std::size_t header :
         under_own_pml() ? std::vector{24} : std::vector{56, 64, 72, 80}) {
        sizes.insert(sizes.end(), {eager - header - 1, eager - header, eager - header + 1});
    }
    return sizes;
}

void check_message(Place from, Place to, std::size_t size, Send send) {
    constexpr std::size_t margin = 64;
    constexpr std::uint64_t margin_seed = UINT64_MAX;
    static std::uint64_t seed = 0;
    ++seed;
    const int count = static_cast<int>(size);
    if (rank() == 0) {
        Buffer buffer(from, size + 3);
        buffer.fill(3, size, seed);
        send(buffer.data() + 3, count, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        buffer.fill(3, size, 0);  // it is ours again
    } else if (rank() == 1) {
        const std::size_t start = margin + 5;
        Buffer buffer(to, start + size + margin);
        buffer.fill(0, start, margin_seed);
        buffer.fill(start + size, margin, margin_seed);
        MPI_Status status;
        int received = 0;
        MPI_Recv(buffer.data() + start, count + margin, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &received);
        EXPECT_EQ(received, count);
        EXPECT_EQ(buffer.check(start, size, seed), std::nullopt)
            << size << " bytes from " << name_of(from) << " to " << name_of(to);
        EXPECT_EQ(buffer.check(0, start, margin_seed), std::nullopt) << size;
        EXPECT_EQ(buffer.check(start + size, margin, margin_seed), std::nullopt) << size;
    }
}

void check_strided(Place from, Place to, bool gaps_in_source, bool gaps_in_target) {
    constexpr std::size_t row = 1001;
    const std::size_t stride = (rank() == 0 ? gaps_in_source : gaps_in_target) ? row + 23 : row;
    for (const std::size_t rows : {3, 150}) {
        std::vector<std::byte> expected(rows * stride, std::byte{0x55});
        const std::vector<std::byte> blank = expected;
        for (std::size_t i = 0; i < rows; ++i) {
            bench::fill_pattern({&expected[i * stride], row}, i);
        }
        MPI_Datatype type = MPI_DATATYPE_NULL;
        MPI_Type_vector(static_cast<int>(rows), row, static_cast<int>(stride), MPI_BYTE, &type);
        MPI_Type_commit(&type);
        Buffer buffer(rank() == 0 ? from : to, expected.size());
        if (rank() == 0) {
            buffer.write(0, expected);
            MPI_Send(buffer.data(), 1, type, 1, 0, MPI_COMM_WORLD);
        } else if (rank() == 1) {
            buffer.write(0, blank);
            MPI_Recv(buffer.data(), 1, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            std::vector<std::byte> found(expected.size());
            buffer.read(0, found);
            EXPECT_TRUE(found == expected) << rows << " rows";
        }
        MPI_Type_free(&type);
    }
}

void check_buffered(Place from, Place to) {
    std::vector<std::byte> room(mib);
    MPI_Buffer_attach(room.data(), static_cast<int>(room.size()));
    for (const std::size_t size : {100UL, parameter("eager_limit") + 1, 300 * kib}) {
        check_message(from, to, size, MPI_Bsend);
    }
    void* detached = nullptr;
    int size = 0;
    MPI_Buffer_detach(&detached, &size);
}

void check_truncation(Place from, Place to) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (const int size : {8, 5000, 100'000, 3'000'000}) {
        for (const bool late : {false, true}) {
            const int room = size / 2 + 1;
            Buffer buffer(rank() == 0 ? from : to, size);
            buffer.fill(0, size, 1);
            if (rank() == 0) {
                MPI_Barrier(comm);
                EXPECT_EQ(MPI_Send(buffer.data(), size, MPI_BYTE, 1, 0, comm), MPI_SUCCESS);
                continue;
            }
            const int source = rank() == 1 ? 0 : MPI_PROC_NULL;
            buffer.fill(0, room, 2);
            buffer.fill(room, size - room, 2);
            if (late) {
                MPI_Barrier(comm);
                MPI_Probe(source, 0, comm, MPI_STATUS_IGNORE);
            }
            MPI_Request request = MPI_REQUEST_NULL;
            MPI_Irecv(buffer.data(), room, MPI_BYTE, source, 0, comm, &request);
            if (!late) {
                MPI_Barrier(comm);
            }
            const int error = MPI_Wait(&request, MPI_STATUS_IGNORE);
            EXPECT_TRUE(rank() > 1 || (error == MPI_ERR_TRUNCATE && !buffer.check(0, room, 1)))
                << size;
            EXPECT_EQ(buffer.check(room, size - room, 2), std::nullopt) << size;
        }
    }
    MPI_Comm_free(&comm);
}

void check_all_to_all(Place from, Place to, int count, std::size_t largest) {
    const auto seed = [](int source, int target, int i) {
        return static_cast<std::uint64_t>(source) << 40U |
               static_cast<std::uint64_t>(target) << 20U | static_cast<std::uint64_t>(i);
    };
    const auto size = [&](int i) { return largest >> static_cast<unsigned>(i % 6); };
    std::list<Buffer> sources;
    std::list<Buffer> targets;
    std::vector<MPI_Request> requests;
    for (int i = 0; i < count; ++i) {
        for (int other = 0; other < ranks(); ++other) {
            sources.emplace_back(from, size(i)).fill(0, size(i), seed(rank(), other, i));
            MPI_Isend(sources.back().data(), static_cast<int>(size(i)), MPI_BYTE, other, 0,
                      MPI_COMM_WORLD, &requests.emplace_back());
            MPI_Irecv(targets.emplace_back(to, size(i)).data(), static_cast<int>(size(i)), MPI_BYTE,
                      other, 0, MPI_COMM_WORLD, &requests.emplace_back());
        }
    }
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    auto target = targets.begin();
    for (int i = 0; i < count; ++i) {
        for (int other = 0; other < ranks(); ++other) {
            EXPECT_EQ(target++->check(0, size(i), seed(other, rank(), i)), std::nullopt);
        }
    }
}

}  // namespace vrdma::test
