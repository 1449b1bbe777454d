// What osc/vrdma promises beyond moving plain blocks: datatypes, requests, atomicity and errors.
#include <algorithm>
#include <numeric>
#include <random>

#include "mpi/window.hpp"

namespace vrdma::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Host, OwnWindow,
                         testing::Values(Flavour::created, Flavour::allocated, Flavour::dynamic),
                         flavour_name);

INSTANTIATE_TEST_SUITE_P(Device, OwnWindow, testing::Values(Flavour::device), flavour_name);

using Longs = std::vector<std::int64_t>;

Longs read_longs(const Buffer& buffer, std::size_t count) {
    Longs found(count);
    buffer.read(0, std::as_writable_bytes(std::span(found)));
    return found;
}

/// Rows of 64-bit words, which may run backward.
struct Grid {
    int rows;
    int width;
    int stride;

    [[nodiscard]] int first() const { return stride < 0 ? (1 - rows) * stride : 0; }
    [[nodiscard]] int place_of(int word) const {
        return first() + word / width * stride + word % width;
    }
    [[nodiscard]] MPI_Datatype type() const {
        MPI_Datatype made = MPI_DATATYPE_NULL;
        MPI_Type_vector(rows, width, stride, MPI_INT64_T, &made);
        MPI_Type_commit(&made);
        return made;
    }
};

TEST_P(OwnWindow, EachAccessTakesADatatypeOnEitherSide) {
    constexpr std::size_t count = window_size / sizeof(std::int64_t);
    for (const auto& [mine, theirs] : {std::pair(Grid{1, 12, 12}, Grid{4, 3, -5}),
                                       std::pair(Grid{6000, 1, 3}, Grid{1, 6000, 6000}),
                                       std::pair(Grid{1500, 6, 7}, Grid{3000, 3, 4}),
                                       std::pair(Grid{1, 9000, 9000}, Grid{3, 3000, 4000})}) {
        Longs given(count);
        std::iota(given.begin(), given.end(), 1);
        Buffer out(place(), window_size);
        out.write(0, std::as_bytes(std::span(given)));
        Buffer old(place(), window_size);
        Buffer back(place(), window_size);
        Longs expected(count);
        Longs expected_old(count);
        Longs expected_back(count);
        for (Buffer* buffer : {&old, &back}) {
            buffer->write(0, std::as_bytes(std::span(expected)));
        }
        memory().write(0, std::as_bytes(std::span(expected)));
        std::array types{mine.type(), theirs.type()};
        const MPI_Aint there = at(target(), theirs.first() * sizeof(std::int64_t));
        MPI_Win_fence(0, window);
        MPI_Put(out.data(), 1, types[0], target(), there, 1, types[1], window);
        MPI_Win_fence(0, window);
        MPI_Accumulate(out.data(), 1, types[0], target(), there, 1, types[1], MPI_SUM, window);
        MPI_Get_accumulate(out.data(), 1, types[0], old.data(), 1, types[0], target(), there, 1,
                           types[1], MPI_SUM, window);
        MPI_Win_fence(0, window);
        MPI_Get(back.data(), 1, types[0], target(), there, 1, types[1], window);
        for (MPI_Datatype& type : types) {
            MPI_Type_free(&type);
        }
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        for (int word = 0; word < mine.rows * mine.width; ++word) {
            const std::int64_t value = given[mine.place_of(word)];
            expected[theirs.place_of(word)] = expected_back[mine.place_of(word)] = 3 * value;
            expected_old[mine.place_of(word)] = 2 * value;
        }
        EXPECT_TRUE(read_longs(memory(), count) == expected) << theirs.rows;
        EXPECT_TRUE(read_longs(old, count) == expected_old) << theirs.rows;
        EXPECT_TRUE(read_longs(back, count) == expected_back) << theirs.rows;
    }
}

TEST_P(OwnWindow, PairsWithPaddingAndUnalignedElementsAreAccumulated) {
    struct Pair {
        double value;
        int index;
    };
    const std::array mine{Pair{2, 7}, Pair{-1, 8}};
    std::array<Pair, 2> found{};
    const double half = 0.5;
    double sum = 0;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target(), 0, window);
    MPI_Accumulate(mine.data(), 2, MPI_DOUBLE_INT, target(), at(target(), 0), 2, MPI_DOUBLE_INT,
                   MPI_MAXLOC, window);
    MPI_Get_accumulate(nullptr, 0, MPI_BYTE, found.data(), 2, MPI_DOUBLE_INT, target(),
                       at(target(), 0), 2, MPI_DOUBLE_INT, MPI_NO_OP, window);
    for (int i = 0; i < 3; ++i) {
        MPI_Fetch_and_op(&half, &sum, MPI_DOUBLE, target(), at(target(), 35), MPI_SUM, window);
        MPI_Win_flush_local(target(), window);
    }
    MPI_Win_unlock(target(), window);
    EXPECT_EQ(std::tuple(found[0].value, found[0].index, found[1].value, found[1].index),
              std::tuple(2, 7, 0, 0));
    EXPECT_EQ(sum, 1);
}

TEST_P(OwnWindow, AFetchFromARanksOwnHostMemoryWritesNothingAfterItsCall) {
    const int one = 1;
    std::array<int, 2> old{};
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&one, old.data(), MPI_INT, target(), at(target(), 0), MPI_SUM, window);
    MPI_Fetch_and_op(&one, &old[1], MPI_INT, rank(), at(rank(), 8), MPI_SUM, window);
    old[1] = place() == Place::host ? -1 : 0;
    MPI_Win_fence(0, window);
    EXPECT_EQ(old[1], place() == Place::host ? -1 : 0);
}

TEST_P(OwnWindow, ARequestEndsWhenItsBufferIsFreeOrFilled) {
    MPI_Win_lock_all(0, window);
    for (const auto& [offset, size] : blocks) {
        Buffer buffer(place(), size);
        const int count = static_cast<int>(size);
        const MPI_Aint there = at(target(), offset);
        MPI_Request request = MPI_REQUEST_NULL;
        for (const bool accumulates : {false, true}) {
            buffer.fill(0, size, accumulates ? 1 : 2);
            accumulates ? MPI_Raccumulate(buffer.data(), count, MPI_BYTE, target(), there, count,
                                          MPI_BYTE, MPI_REPLACE, window, &request)
                        : MPI_Rput(buffer.data(), count, MPI_BYTE, target(), there, count, MPI_BYTE,
                                   window, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
            buffer.fill(0, size, 0);
            MPI_Win_flush_all(window);
            MPI_Rget(buffer.data(), count, MPI_BYTE, target(), there, count, MPI_BYTE, window,
                     &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);  // NOLINT
            EXPECT_EQ(buffer.check(0, size, accumulates ? 1 : 2), std::nullopt);
        }
    }
    MPI_Win_unlock_all(window);
}

int class_of(int code) {
    int its_class = MPI_SUCCESS;
    MPI_Error_class(code, &its_class);
    return its_class;
}

TEST_P(OwnWindow, AnAccessOutsideItOrItsEpochIsAnErrorAndChangesNothing) {
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    memory().fill(0, window_size, 5);
    MPI_Barrier(MPI_COMM_WORLD);
    const Longs ones(20'000, 1);
    const auto add = [&](int count, std::size_t offset) {
        return class_of(MPI_Accumulate(ones.data(), count, MPI_INT64_T, target(),
                                       at(target(), offset), count, MPI_INT64_T, MPI_SUM, window));
    };
    EXPECT_EQ(add(1, 0), MPI_ERR_RMA_SYNC);
    for (const int result :
         {MPI_Win_unlock(target(), window), MPI_Win_flush(target(), window),
          MPI_Win_complete(window), MPI_Win_wait(window), MPI_Win_unlock_all(window)}) {
        EXPECT_EQ(class_of(result), MPI_ERR_RMA_SYNC);
    }
    MPI_Win_lock(MPI_LOCK_SHARED, target(), 0, window);
    for (const int result : {MPI_Win_lock(MPI_LOCK_SHARED, target(), 0, window),
                             MPI_Win_lock_all(0, window), MPI_Win_fence(0, window)}) {
        EXPECT_EQ(class_of(result), MPI_ERR_RMA_SYNC);
    }
    for (const int count : {2, 20'000}) {
        // In a dynamic window, only the target knows of a short one, and the flush tells.
        const std::size_t offset = window_size + 8 - count * sizeof(std::int64_t);
        const int added = add(count, offset);
        EXPECT_EQ(added + class_of(MPI_Win_flush(target(), window)), MPI_ERR_RMA_RANGE);
        const int put = class_of(MPI_Put(ones.data(), count, MPI_INT64_T, target(),
                                         at(target(), offset), count, MPI_INT64_T, window));
        EXPECT_EQ(put + class_of(MPI_Win_flush(target(), window)), MPI_ERR_RMA_RANGE);
    }
    double real = 0;
    EXPECT_EQ(class_of(MPI_Fetch_and_op(ones.data(), &real, MPI_DOUBLE, target(), at(target(), 8),
                                        MPI_BXOR, window)),
              MPI_ERR_OP);
    EXPECT_EQ(add(1, 0), MPI_SUCCESS) << "it goes on working";
    EXPECT_EQ(MPI_Win_unlock(target(), window), MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    std::vector<std::byte> expected(window_size);
    bench::fill_pattern(expected, 5);
    std::vector<std::byte> found(window_size);
    memory().read(0, found);
    EXPECT_TRUE(std::ranges::equal(std::span(found).subspan(8), std::span(expected).subspan(8)));
}

TEST_P(OwnWindow, AnExclusiveLockKeepsTheOthersOut) {
    constexpr int rounds = 10;
    for (int round = 0; round < rounds; ++round) {
        std::int64_t value = -1;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, at(0, 0), 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        MPI_Put(&++value, 1, MPI_INT64_T, 0, at(0, 0), 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_EQ(read_longs(memory(), 1)[0], rank() == 0 ? rounds * ranks() : 0);
}

struct Addition {
    int to;
    int start;
    int length;
};

/// Most are of a few words, and some of up to all `count`.
std::vector<Addition> draw_additions(int seed, int number, int count) {
    std::mt19937 random(seed);
    std::vector<Addition> additions(number);
    for (auto& [to, start, length] : additions) {
        const int longest = random() % 8 == 0 ? count : 4;
        to = static_cast<int>(random() % ranks());
        length = 1 + static_cast<int>(random() % longest);
        start = static_cast<int>(random() % (count - length + 1));
    }
    return additions;
}

/// Each rank adds to ranges of each window, its own included, as its seed says. So every rank can
/// work out what its window must hold. VRDMA_TEST_CUT, if set, is a shell line that breaks rails.
TEST_P(OwnWindow, ConcurrentAccumulatesAreEachAppliedOnceAndInOrder) {
    constexpr int count = 6000;
    const char* cut = std::getenv("VRDMA_TEST_CUT");
    const int in_a_round = lane() == "verbs" || place() == Place::device ? 40 : 1500;
    Longs expected(count + ranks());
    memory().write(0, std::as_bytes(std::span(expected)));
    Longs addends(count);
    std::iota(addends.begin(), addends.end(), 1);
    MPI_Barrier(MPI_COMM_WORLD);
    // NOLINTNEXTLINE(cert-env33-c): the test's own line
    ASSERT_TRUE(cut == nullptr || rank() != 0 || std::system(cut) == 0);
    std::int64_t last_ticket = 0;
    for (int round = 0, rounds_left = 3; rounds_left > 0; ++round) {
        ASSERT_LT(round, 2000) << "no rail failed";
        MPI_Win_lock_all(0, window);
        for (int from = 0; from < ranks(); ++from) {
            for (const auto& [to, start, length] :
                 draw_additions(round * 1000 + from, in_a_round, count)) {
                if (from == rank()) {
                    MPI_Accumulate(addends.data(), length, MPI_INT64_T, to, at(to, start * 8),
                                   length, MPI_INT64_T, MPI_SUM, window);
                }
                const auto changed = std::span(expected).subspan(start, to == rank() ? length : 0);
                std::ranges::transform(changed, addends, changed.begin(), std::plus<>());
            }
        }
        // Each of these must find the one before it.
        std::array<std::int64_t, 8> tickets{};
        std::array<std::int64_t, 8> found{};
        std::iota(tickets.begin(), tickets.end(), last_ticket + 1);
        for (std::size_t i = 0; i < tickets.size(); ++i) {
            MPI_Fetch_and_op(&tickets.at(i), &found.at(i), MPI_INT64_T, target(),
                             at(target(), (count + rank()) * 8), MPI_REPLACE, window);
        }
        MPI_Win_unlock_all(window);
        for (const std::int64_t ticket : found) {
            ASSERT_EQ(ticket, last_ticket++);
        }
        unsigned long failures = read_variable("failures");
        MPI_Allreduce(MPI_IN_PLACE, &failures, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
        rounds_left -= cut == nullptr || failures > 0 ? 1 : 0;
    }
    expected[count + origin()] = last_ticket;
    EXPECT_TRUE(read_longs(memory(), expected.size()) == expected);
}

TEST(DynamicWindow, AnAccessMaySpanRegionsThatAdjoinButNoneThatHasBeenDetached) {
    constexpr int half = 30'000;
    Longs memory(2 * half);
    const Longs ones(memory.size(), 1);
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    for (const int start : {0, half}) {
        MPI_Win_attach(window, &memory[start], half * sizeof(std::int64_t));
    }
    EXPECT_EQ(class_of(MPI_Win_attach(window, &memory[half - 1], 8)), MPI_ERR_RMA_ATTACH);
    std::vector<MPI_Aint> starts(ranks());
    MPI_Get_address(memory.data(), &starts[rank()]);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, starts.data(), 1, MPI_AINT, MPI_COMM_WORLD);
    const auto put_all = [&] {
        MPI_Win_fence(0, window);
        const int result = MPI_Put(ones.data(), 2 * half, MPI_INT64_T, target(), starts[target()],
                                   2 * half, MPI_INT64_T, window);
        MPI_Win_fence(0, window);
        return class_of(result);
    };
    EXPECT_EQ(put_all(), MPI_SUCCESS);
    EXPECT_TRUE(memory == ones);
    std::ranges::fill(memory, 0);
    MPI_Win_detach(window, &memory[half]);
    EXPECT_EQ(put_all(), MPI_ERR_RMA_RANGE);
    EXPECT_TRUE(memory == Longs(memory.size()));
    MPI_Win_free(&window);
}

/// For two ranks.
using PairWindow = Window;
INSTANTIATE_TEST_SUITE_P(Host, PairWindow, testing::Values(Flavour::created), flavour_name);

/// Each may go as messages or as a transfer, by whether its target is waiting just then.
TEST_P(PairWindow, LoneAccessesOfUpToSomeMebibytesArriveWhole) {
    constexpr std::array sizes{16'384, 17'377, 40'001, 65'536, 300'001, 1'100'000, 4 << 20};
    const int rounds = static_cast<int>(sizes.size()) * (lane() == "shm" ? 4 : 1);
    const Buffer memory(Place::host, sizes.back() + rounds);
    MPI_Win large = MPI_WIN_NULL;
    MPI_Win_create(memory.data(), sizes.back() + rounds, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &large);
    MPI_Win_lock_all(0, large);
    for (int round = 0; round < rounds && rank() == 0; ++round) {
        const int size = sizes.at(round % sizes.size());
        Buffer out(Place::host, size);
        const Buffer in(Place::host, size);
        out.fill(0, size, round);
        MPI_Put(out.data(), size, MPI_BYTE, 1, round, size, MPI_BYTE, large);
        MPI_Win_flush(1, large);
        MPI_Get(in.data(), size, MPI_BYTE, 1, round, size, MPI_BYTE, large);
        MPI_Win_flush(1, large);
        EXPECT_TRUE(std::equal(out.data(), out.data() + size, in.data())) << round;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock_all(large);
    MPI_Win_free(&large);
}

TEST_P(PairWindow, AccumulatesStreamAndAFlushTakesOneReply) {
    const std::int64_t one = 1;
    const auto messages_for = [&](int accumulates) {
        MPI_Win_lock(MPI_LOCK_SHARED, target(), MPI_MODE_NOCHECK, window);
        const std::uint64_t before = read_variable(lane() + "_messages");
        for (int i = 0; i < accumulates; ++i) {
            MPI_Accumulate(&one, 1, MPI_INT64_T, target(), at(target(), 0), 1, MPI_INT64_T, MPI_SUM,
                           window);
        }
        MPI_Win_unlock(target(), window);
        return read_variable(lane() + "_messages") - before;
    };
    const std::uint64_t at_start = read_variable(lane() + "_messages");
    if (rank() == 0) {
        messages_for(1);  // which finds the window
        EXPECT_LE(messages_for(1), 2U);
        EXPECT_EQ(messages_for(100), 101U);
        send(nullptr, 0, target());
    } else if (origin() == 0) {
        receive(nullptr, 0, 0);
        // One for each flush, the answer as to where the window is, and a receipt for the first of
        // the hundred, whose origin expects a flush to follow as it did before.
        EXPECT_LE(read_variable(lane() + "_messages") - at_start, 5U);
    }
}

}  // namespace
}  // namespace vrdma::test
