// Collectives beside Open MPI's own, in unusual arithmetic, and with blocks that lie oddly.
#include <algorithm>
#include <cfenv>
#include <complex>
#include <fstream>

#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

/// Open MPI reduces from its progress callback to make a communicator, so each rank starts those
/// reductions at another moment among the program's.
TEST(Collectives, NonblockingOnesMayRunWhileCommunicatorsAreBeingDuplicated) {
    for (int round = 0; round < 8; ++round) {
        std::array<MPI_Comm, 3> made{};
        std::array<int, made.size()> sums{};
        std::vector<MPI_Request> requests;
        for (std::size_t i = 0; i < made.size(); ++i) {
            MPI_Comm_idup(MPI_COMM_WORLD, &made.at(i), &requests.emplace_back());
            for (int polls = (rank() + round + i) % 3 * 20, found = 0; polls > 0; --polls) {
                MPI_Iprobe(0, 99, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
            }
            sums.at(i) = 1000 + rank();
            MPI_Iallreduce(MPI_IN_PLACE, &sums.at(i), 1, MPI_INT,
                           round % 2 == 0 ? MPI_SUM : MPI_MAX, MPI_COMM_WORLD,
                           &requests.emplace_back());
        }
        MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
        for (std::size_t i = 0; i < made.size(); ++i) {
            EXPECT_EQ(sums.at(i), round % 2 == 0 ? ranks() * (1999 + ranks()) / 2 : 999 + ranks());
            MPI_Barrier(made.at(i));
            MPI_Comm_free(&made.at(i));
        }
    }
}

TEST(OwnCollectives, TheBackgroundThreadRoundsAsTheProgramDoes) {
    std::vector<double> sums(1000, rank() == 0 ? 1 : 0x1p-60);
    MPI_Request request = MPI_REQUEST_NULL;
    std::this_thread::sleep_for(std::chrono::milliseconds(rank() == 0 ? 0 : 20));
    std::fesetround(FE_UPWARD);
    MPI_Iallreduce(MPI_IN_PLACE, sums.data(), 1000, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    std::fesetround(FE_TONEAREST);
    std::this_thread::sleep_for(std::chrono::milliseconds(rank() == 0 ? 200 : 0));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_GT(std::ranges::min(sums), 1.0);
}

template <typename T>
void check_reduction(MPI_Datatype type, MPI_Op op, T first, T others, T expected) {
    for (const int count : {1, 1000}) {
        std::vector<T> values(count, rank() == 0 ? first : others);
        MPI_Allreduce(MPI_IN_PLACE, values.data(), count, type, op, MPI_COMM_WORLD);
        EXPECT_EQ(std::ranges::count(values, ranks() > 1 ? expected : first), count);
    }
}

TEST(Collectives, EachKindOfNumberThatFillsAWordHasItsOwnSum) {
    const long others = ranks() - 1;
    const long large = 1L << 55U;  // a double would drop what is added to it
    check_reduction<long>(MPI_LONG, MPI_SUM, large, -1, large - others);
    check_reduction<std::uint64_t>(MPI_UINT64_T, MPI_SUM, ~0UL, 1, others - 1);
    check_reduction<MPI_Aint>(MPI_AINT, MPI_SUM, large, 1, large + others);
    check_reduction<double>(MPI_DOUBLE, MPI_SUM, 0.5, -2, 0.5 - 2.0 * static_cast<double>(others));
    check_reduction<std::complex<float>>(MPI_C_FLOAT_COMPLEX, MPI_SUM, {0, 0}, {1, -1},
                                         {static_cast<float>(others), static_cast<float>(-others)});
}

TEST(Collectives, SmallIntegersWrapRoundAndEachTypeKeepsItsSign) {
    const auto sum = [](int each) { return each * ranks(); };
    check_reduction<std::int8_t>(MPI_INT8_T, MPI_SUM, 100, 100, sum(100));
    check_reduction<std::uint8_t>(MPI_UINT8_T, MPI_SUM, 200, 200, sum(200));
    check_reduction<std::int16_t>(MPI_SHORT, MPI_SUM, 30'000, 30'000, sum(30'000));
    check_reduction<std::uint16_t>(MPI_UINT16_T, MPI_SUM, 60'000, 60'000, sum(60'000));
    check_reduction<MPI_Offset>(MPI_OFFSET, MPI_MIN, 5, -1, -1);
    check_reduction<unsigned long>(MPI_UNSIGNED_LONG, MPI_MAX, 5, ~0UL, ~0UL);
}

/// MPI forbids this, but Open MPI's own collectives let it pass.
TEST(OwnCollectives, ABlockMayBeShorterThanItsSlot) {
    constexpr int slot = 64;
    const std::string mine(rank() + 1, 'x');
    std::string all(std::size_t{slot} * ranks(), '\0');
    EXPECT_EQ(MPI_Allgather(mine.data(), rank() + 1, MPI_CHAR, all.data(), slot, MPI_CHAR,
                            MPI_COMM_WORLD),
              MPI_SUCCESS);
    for (int other = 0; other < ranks(); ++other) {
        EXPECT_EQ(all.substr(std::size_t{slot} * other, other + 1), std::string(other + 1, 'x'));
    }
}

std::size_t most_memory_used() {
    return std::stoul(thread_status("mpi-tests", "VmHWM")) * kib;
}

TEST(OwnCollectives, LongBlocksThatLieApartNeedNoSecondBuffer) {
    constexpr int block = 8 * mib;
    constexpr int stride = block + 64;
    const std::vector<int> counts(ranks(), block);
    std::vector<int> places(ranks());
    std::ranges::generate(places, [place = ranks() * stride]() mutable { return place -= stride; });
    Buffer all(host, std::size_t{stride} * ranks());
    all.fill(0, all.size(), 1000);
    all.fill(places[rank()], block, rank());
    std::ofstream("/proc/self/clear_refs") << "5\n";  // which resets that peak
    const std::size_t before = most_memory_used();
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_BYTE, all.data(), counts.data(), places.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    EXPECT_LT(most_memory_used(), before + block);
    for (int other = 0; other < ranks(); ++other) {
        EXPECT_EQ(all.check(places[other], block, other), std::nullopt);
    }
}

TEST(OwnCollectives, PairsOfAValueAndAnIndexKeepTheirPadding) {
    struct Pair {
        double value;
        int index;
        int padding;
    };
    for (const int count : {1, 50'000}) {
        std::vector<Pair> pairs;
        pairs.reserve(count);
        for (int i = 0; i < count; ++i) {
            pairs.push_back({(i + rank()) % ranks() * 0.5, rank(), rank() + i});
        }
        const std::uint64_t before = read_variable("collectives_run");
        MPI_Allreduce(MPI_IN_PLACE, pairs.data(), count, MPI_DOUBLE_INT, MPI_MINLOC,
                      MPI_COMM_WORLD);
        EXPECT_EQ(read_variable("collectives_run"), before + (ranks() > 1 ? 1 : 0));
        for (int i = 0; i < count; ++i) {
            ASSERT_EQ(std::tuple(pairs[i].value, (pairs[i].index + i) % ranks(), pairs[i].padding),
                      std::tuple(0.0, 0, rank() + i));
        }
    }
}

/// Its element is longer than any piece or segment of a plan, and starts before its address.
TEST(OwnCollectives, TheProgramsOperationRunsOnItsThreadAndGetsWholeElements) {
    constexpr int words = 300'000;
    static const std::thread::id thread = std::this_thread::get_id();
    const auto add = [](void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {  // NOLINT
        EXPECT_EQ(std::this_thread::get_id(), thread);
        for (int i = -1; i < *count * words - 1; ++i) {
            static_cast<int*>(in_out)[i] += static_cast<int*>(in)[i];
        }
    };
    MPI_Op op = MPI_OP_NULL;
    MPI_Op_create(add, 1, &op);
    MPI_Datatype type = MPI_DATATYPE_NULL;
    const int start = -1;
    MPI_Type_indexed(1, &words, &start, MPI_INT, &type);
    MPI_Type_commit(&type);
    std::vector<int> data(std::size_t{3} * words, rank() + 1);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &data[1], 3, type, op, MPI_COMM_WORLD, &request);
    MPI_Op_free(&op);
    MPI_Type_free(&type);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_EQ(std::ranges::count(data, ranks() * (ranks() + 1) / 2), 3 * words);
}

/// The last rank has no neighbour, so MPI's bindings do not pass its call on.
TEST(OwnCollectives, AGraphMayNameANeighbourTwiceAndLeaveARankOut) {
    const int ring = std::max(ranks() - 1, 1);
    const int degree = rank() < ring ? 2 : 0;
    const std::vector<int> sources(2, (rank() + ring - 1) % ring);
    const std::vector<int> destinations(2, (rank() + 1) % ring);
    const std::array weights{1, 1};
    MPI_Comm graph = MPI_COMM_NULL;
    MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, degree, sources.data(), weights.data(), degree,
                                   destinations.data(), weights.data(), MPI_INFO_NULL, 0, &graph);
    const std::array sent{rank(), rank() + 100};
    std::array got{sources[0], sources[0] + 100};
    std::fill_n(got.begin(), degree, -1);
    MPI_Neighbor_alltoall(sent.data(), degree / 2, MPI_INT, got.data(), degree / 2, MPI_INT, graph);
    EXPECT_EQ(got, (std::array{sources[0], sources[0] + 100}));
    MPI_Barrier(graph);
    MPI_Comm_free(&graph);
}

}  // namespace
}  // namespace vrdma::test
