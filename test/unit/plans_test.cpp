// Every plan against what MPI says of its collective.
#include <bit>
#include <numeric>

#include "ompi/mca/coll/vrdma/plan_cache.hpp"
#include "unit/plan_model.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

using coll::Kind;
using coll::Shape;

/// One call on all ranks, with its right results.
class Trial {
  public:
    /// `size` is as in a Shape. If it is `uneven`, each block has a size of its own up to that.
    Trial(const Placement& placement, Kind kind, std::size_t size, bool is_uneven,
          std::mt19937_64& random, bool keeps_order = false)
        : model(placement),
          random_(random),
          shape_{.kind = kind, .is_uneven = is_uneven, .keeps_order = keeps_order, .size = size} {
        shape_.is_coarse = size > 100 * kib && !keeps_order && random() % 2 == 0;
        shape_.root = static_cast<int>(random() % ranks_);
        shape_.in_place = kind > Kind::bcast && kind != Kind::neighbours && random() % 3 == 0;
        model.keeps_order = keeps_order;
        for (std::size_t i = 0; i < ranks_ * ranks_; ++i) {
            const std::size_t mirror = i % ranks_ * ranks_ + i / ranks_;
            const std::size_t drawn = random() % 4 == 0 ? 0 : random() % (size + 1);
            sizes_.push_back(!is_uneven                      ? size
                             : shape_.in_place && mirror < i ? sizes_[mirror]
                                                             : drawn);
        }
        for (std::size_t rank = 0; rank < ranks_; ++rank) {
            prepare(rank);
        }
        model.run();
        for (std::size_t rank = 0; rank < ranks_ && !testing::Test::HasFailure(); ++rank) {
            check(rank);
        }
    }

    PlanModel model;

  private:
    using Data = std::vector<std::uint8_t>;

    struct Call {
        Shape shape;
        coll::Lists lists{};
        std::vector<Data> before{3};
        std::vector<Data> after{3};

        void add(coll::Place place, const Data& first, const Data& last) {
            for (auto [operands, data] : {std::pair(&before, &first), {&after, &last}}) {
                operands->resize(std::max<std::size_t>(operands->size(), place.operand + 1));
                std::ranges::copy(*data, std::back_inserter((*operands)[place.operand]));
            }
        }
        /// Adds a block to that buffer, or lists it.
        void add_block(bool is_listed, coll::Place buffer, const Data& first, const Data& last) {
            add(is_listed ? coll::listed_block(lists.sizes.size()) : buffer, first, last);
            if (shape.is_uneven) {
                lists.sizes.push_back(last.size());
            }
        }
    };

    /// So many bytes of a rank's contribution, from `start` on.
    static Data given(std::size_t rank, std::size_t start, std::size_t size) {
        Data data(size);
        for (std::size_t i = 0; i < size; ++i) {
            data[i] = ((start + i) * 0x9e3779b1U + rank * 0x85ebca6bU) * 0xc2b2ae35U >> 24U;
        }
        return data;
    }
    [[nodiscard]] Data block(std::size_t from, std::size_t to) const {
        return given(from, to, sizes_[from * ranks_ + to]);
    }
    /// The reduction of the first `count` ranks' data.
    const Data& prefix(std::size_t count, std::size_t size) {
        while (prefixes_.size() < count) {
            Data next = given(prefixes_.size(), 0, size);
            for (std::size_t i = 0; i < size && !prefixes_.empty(); ++i) {
                next[i] = combined(prefixes_.back()[i], next[i], shape_.keeps_order);
            }
            prefixes_.push_back(std::move(next));
        }
        return prefixes_[count - 1];
    }

    void describe_reduction(Call& call, std::size_t rank) {
        const Kind kind = shape_.kind;
        const bool scatters = kind == Kind::reduce_scatter;
        const auto start_of = [&](std::size_t end) {
            return std::reduce(sizes_.begin(), sizes_.begin() + end);
        };
        const Data mine = given(rank, 0, scatters ? start_of(ranks_) : shape_.size);
        const std::size_t count = kind == Kind::scan     ? rank + 1
                                  : kind == Kind::exscan ? rank
                                  : kind != Kind::reduce || std::cmp_equal(rank, shape_.root)
                                      ? ranks_
                                      : 0;
        Data result = count > 0 ? prefix(count, mine.size()) : Data();
        if (scatters) {
            result = {result.begin() + start_of(rank), result.begin() + start_of(rank + 1)};
            call.lists.sizes.assign(sizes_.begin(),
                                    sizes_.begin() + (shape_.is_uneven ? ranks_ : 0));
        }
        if (call.shape.in_place) {
            const std::size_t size = result.size();
            std::copy(mine.begin() + size, mine.end(), std::back_inserter(result));
            call.add(coll::output, mine, result);
        } else {
            call.add(coll::input, mine, mine);
            call.add(coll::output, Data(result.size()), result);
        }
    }

    void describe_gather(Call& call, std::size_t rank, bool has_all) {
        call.shape.lists_blocks =
            shape_.is_uneven && (shape_.kind == Kind::gather || random_() % 2 == 0);
        for (std::size_t from = 0; from < ranks_ && has_all; ++from) {
            const Data data = block(0, from);
            call.add_block(call.shape.lists_blocks, coll::output,
                           call.shape.in_place && from == rank ? data : Data(data.size()), data);
        }
        if (!call.shape.in_place) {
            call.add(coll::input, block(0, rank), block(0, rank));
        }
    }

    void describe_scatter(Call& call, std::size_t rank, bool has_all) const {
        for (std::size_t to = 0; to < ranks_ && has_all; ++to) {
            call.add_block(shape_.is_uneven, coll::input, block(0, to), block(0, to));
        }
        if (!call.shape.in_place) {
            call.add(coll::output, Data(sizes_[rank]), block(0, rank));
        }
    }

    /// Among neighbours, each rank sends to itself and to the next two.
    void describe_alltoall(Call& call, std::size_t rank) const {
        const bool is_near = shape_.kind == Kind::neighbours;
        for (std::size_t i = 0; i < (is_near ? 3 : ranks_) && !shape_.in_place; ++i) {
            const std::size_t to = is_near ? (rank + i) % ranks_ : i;
            call.add_block(shape_.is_uneven, coll::input, block(rank, to), block(rank, to));
            call.lists.peers.resize(is_near ? ++call.lists.first_source : 0, static_cast<int>(to));
        }
        for (std::size_t i = 0; i < (is_near ? 3 : ranks_); ++i) {
            const std::size_t from = is_near ? (rank + 2 * ranks_ - i) % ranks_ : i;
            const Data data = block(from, rank);
            call.add_block(shape_.is_uneven, coll::output,
                           shape_.in_place ? block(rank, from) : Data(data.size()), data);
            call.lists.peers.resize(is_near ? 4 + i : 0, static_cast<int>(from));
        }
    }

    void prepare(std::size_t rank) {
        const Kind kind = shape_.kind;
        const bool has_all = !has_root(kind) || std::cmp_equal(rank, shape_.root);
        Call call{shape_};
        call.shape.in_place = shape_.in_place && has_all;
        if (shape_.is_uneven) {
            call.shape.size = has_all ? 0 : sizes_[rank];
        }
        if (kind == Kind::bcast) {
            call.add(coll::output, given(rank, 0, shape_.size), given(shape_.root, 0, shape_.size));
        } else if (reduces(kind)) {
            describe_reduction(call, rank);
        } else if (kind == Kind::allgather || kind == Kind::gather) {
            describe_gather(call, rank, has_all);
        } else if (kind == Kind::scatter) {
            describe_scatter(call, rank, has_all);
        } else if (kind != Kind::barrier) {
            describe_alltoall(call, rank);
        }
        PlanModel::Member& member = model.members[rank];
        for (std::uint32_t operand = 1; operand < call.before.size(); ++operand) {
            if (random_() % 4 == 0 && !call.before[operand].empty()) {
                member.on_device.insert(operand);
                call.shape.storage_of(operand) = coll::Storage::device;
            }
        }
        member.plan =
            make_plan(model.placement.seen_by(static_cast<int>(rank)), call.shape, call.lists);
        member.operands = std::move(call.before);
        member.operands[0].resize(member.plan.scratch_size);
        expected_.push_back(std::move(call.after));
    }

    void check(std::size_t rank) {
        const PlanModel::Member& member = model.members[rank];
        ASSERT_TRUE(PlanModel::has_ended(member)) << "rank " << rank << " waits for ever";
        for (std::size_t operand = 1; operand < member.operands.size(); ++operand) {
            ASSERT_TRUE(member.operands[operand] == expected_[rank][operand])
                << "operand " << operand << " of rank " << rank;
        }
    }

    std::mt19937_64& random_;
    const std::size_t ranks_ = model.members.size();
    Shape shape_;
    std::vector<std::size_t> sizes_;  // of the block from each rank to each
    std::vector<Data> prefixes_;
    std::vector<std::vector<Data>> expected_;
};

Placement random_placement(std::size_t ranks, std::mt19937_64& random) {
    const std::size_t nodes =
        random() % 3 == 0 ? 1 : 1 + random() % (random() % 2 == 0 ? ranks : 4);
    const bool are_dealt_out = random() % 2 == 0;
    const bool share_cores = random() % 3 == 0;
    std::vector<std::uint32_t> labels;
    std::vector<coll::Topology::Seat> seats;
    for (std::size_t rank = 0, kinds = 1 + random() % 3; rank < ranks; ++rank) {
        labels.push_back(are_dealt_out ? random() % nodes : rank * nodes / ranks);
        seats.push_back(
            {Placement::seat(random() % kinds, random() % kinds, random() % kinds), share_cores});
    }
    return {std::make_shared<coll::Groups>(labels), seats};
}

std::size_t depth_of(const Trial& trial) {
    return std::ranges::max(trial.model.members, {}, &PlanModel::Member::depth).depth;
}

TEST(Plans, GiveTheRightResultOnAnyNumberOfRanksAndNodes) {
    std::mt19937_64 random = seeded_random();
    for (std::size_t trial = 0; trial < 660 && !HasFailure(); ++trial) {
        const bool is_long = trial % 12 == 0;
        const std::size_t ranks = 2 + random() % (is_long ? 7 : trial % 2 == 0 ? 20 : 70);
        const auto kind = static_cast<Kind>(1 + trial % 11);
        const bool is_in_blocks = kind >= Kind::reduce_scatter;
        const std::size_t most = is_long ? (is_in_blocks ? 140 : 1200) * kib
                                         : (is_in_blocks ? 200 : 12 * kib) >> random() % 2 * 4;
        const bool is_uneven = kind == Kind::neighbours || (is_in_blocks && random() % 3 == 0);
        SCOPED_TRACE("trial " + std::to_string(trial) + ", " + name_of(kind));
        Trial(random_placement(ranks, random), kind, most - random() % most / (is_long ? 4 : 1),
              is_uneven, random, reduces(kind) && random() % 3 == 0);
    }
}

TEST(Plans, GatherLongBlocksOfWhichSomeAreEmpty) {
    std::mt19937_64 random = seeded_random();
    for (std::uint32_t trial = 0; trial < 24 && !HasFailure(); ++trial) {
        Trial(Placement::of_full_nodes(1 + trial % 2, 2 + trial % 3 * 4, trial % 4 < 2),
              Kind::allgather, 30 * kib, true, random);
    }
}

TEST(Plans, TakeTwoRoundsAtMostOnlyIfAllRanksShareCores) {
    std::mt19937_64 random = seeded_random();
    for (std::uint32_t ranks = 5; ranks <= 16; ++ranks) {
        for (const bool all_share : {true, false}) {
            Placement placement = Placement::of_full_nodes(1, ranks, true);
            std::ranges::fill(placement.seats, coll::Topology::Seat{0, true});
            placement.seats.at(random() % ranks).shares_cores = all_share;
            for (const Kind kind : {Kind::allreduce, Kind::allgather}) {
                const bool is_uneven = all_share && kind == Kind::allgather && ranks % 2 == 0;
                EXPECT_EQ(depth_of({placement, kind, 1 + random() % 100, is_uneven, random}) <= 2,
                          all_share)
                    << ranks;
            }
        }
    }
}

TEST(Plans, NoRankLeavesABarrierBeforeAllHaveComeToIt) {
    std::mt19937_64 random = seeded_random();
    for (std::size_t trial = 0; trial < 200; ++trial) {
        PlanModel model(random_placement(2 + trial % 40, random));
        model.are_sends_buffered = true;
        for (int rank = 0; rank < model.placement.size(); ++rank) {
            model.members[rank].plan = make_plan(model.placement.seen_by(rank), {});
            model.members[rank].operands.resize(1);
        }
        model.run(static_cast<int>(random() % model.members.size()));
        ASSERT_TRUE(std::ranges::none_of(model.members, PlanModel::has_ended)) << trial;
        model.run();
        ASSERT_TRUE(std::ranges::all_of(model.members, PlanModel::has_ended)) << trial;
    }
}

/// coll/xhc gathers up its levels and releases down them, which is two crossings for each level
/// and two lines for each rank.
TEST(Plans, ABarrierOrAShortAllreduceCrossesEachLevelOfANodeTwiceAtMost) {
    std::mt19937_64 random = seeded_random();
    for (const Kind kind : {Kind::barrier, Kind::allreduce}) {
        const Trial trial(Placement::of_full_nodes(1, 128), kind, kind == Kind::barrier ? 0 : 8,
                          false, random);
        EXPECT_EQ(depth_of(trial), 5U);
        EXPECT_EQ(trial.model.messages, 2U * 127);
        EXPECT_EQ(trial.model.messages_between_caches, 2U * 15);
    }
}

TEST(Plans, StepsAndMessagesGrowWithTheLogarithmOfTheRanks) {
    std::mt19937_64 random = seeded_random();
    for (const Placement& placement :
         {Placement::of_full_nodes(1, 96), Placement::of_full_nodes(6, 64),
          Placement::of_full_nodes(100, 1)}) {
        const std::size_t rounds = std::bit_width(placement.seats.size() - 1);
        for (const Kind kind :
             {Kind::barrier, Kind::bcast, Kind::reduce, Kind::allreduce, Kind::scan}) {
            const Trial trial(placement, kind, kind == Kind::barrier ? 0 : 8, false, random);
            EXPECT_LE(trial.model.messages, placement.size() * rounds);
            EXPECT_LE(depth_of(trial), 2 * rounds);
            for (const PlanModel::Member& member : trial.model.members) {
                EXPECT_LE(member.plan.steps.size(), 8 * rounds);
            }
        }
    }
}

TEST(Plans, EachByteCrossesToEachOtherNodeOnce) {
    std::mt19937_64 random = seeded_random();
    constexpr std::size_t nodes = 3;
    constexpr std::size_t size = 96 * kib;
    std::vector<std::uint32_t> labels{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2};
    std::ranges::shuffle(labels, random);
    const Placement placement{std::make_shared<coll::Groups>(labels),
                              std::vector<coll::Topology::Seat>(labels.size())};
    for (const Kind kind : {Kind::bcast, Kind::allreduce, Kind::reduce_scatter, Kind::allgather}) {
        const Trial trial(placement, kind,
                          kind >= Kind::reduce_scatter ? size / labels.size() : size, false,
                          random);
        // An allreduce has its operands to move, and then its result.
        EXPECT_EQ(trial.model.bytes_between_nodes,
                  (nodes - 1) * size * (kind == Kind::allreduce ? 2 : 1));
    }
}

TEST(Plans, ARankSendsOneMessageOfShortBlocksToEachOtherNode) {
    std::mt19937_64 random = seeded_random();
    const Trial trial(Placement::of_full_nodes(5, 16), Kind::alltoall, 8, false, random);
    EXPECT_EQ(trial.model.messages_between_nodes, 80U * 4);
    const coll::Plan plan = make_plan(Placement::of_full_nodes(64, 128).seen_by(200),
                                      {.kind = Kind::alltoall, .size = 8});
    EXPECT_LT(plan.steps.size(), 1000U);
}

TEST(Plans, AShortCollectiveCopiesDeviceDataOnceEachWay) {
    constexpr auto device = coll::Storage::device;
    for (const Kind kind : {Kind::bcast, Kind::allreduce, Kind::scan, Kind::allgather,
                            Kind::alltoall, Kind::gather}) {
        for (const int rank : {0, 8, 9}) {
            const coll::Plan plan =
                make_plan(Placement::of_full_nodes(2, 16).seen_by(rank),
                          {.kind = kind, .storages = {device, device}, .size = 64});
            for (const coll::Place operand : {coll::input, coll::output}) {
                EXPECT_LE(std::ranges::count_if(plan.steps,
                                                [&](const coll::Step& step) {
                                                    return step.place.operand == operand.operand ||
                                                           step.source.operand == operand.operand;
                                                }),
                          1)
                    << name_of(kind);
            }
        }
    }
}

/// The operation waits once for each batch of messages, and once for a run of launches.
TEST(Plans, ALongAllreduceAmongEightGpusTakesThreeStepsAfterItsBallot) {
    const coll::Plan plan =
        make_plan(Placement::of_full_nodes(1, 8).seen_by(3),
                  {.kind = Kind::allreduce, .is_coarse = true, .size = 64 * mib, .element = 4});
    std::vector<bool> are_launches;
    for (const coll::Step& step : plan.steps) {
        are_launches.push_back(step.action == coll::Action::reduce);
    }
    EXPECT_EQ(std::unique(are_launches.begin(), are_launches.end()) - are_launches.begin(), 3);
    EXPECT_EQ(std::ranges::count_if(plan.steps,
                                    [](const coll::Step& step) {
                                        return step.action >= coll::Action::wait ||
                                               step.action == coll::Action::absorb;
                                    }),
              1);
}

TEST(Plans, ScratchMemoryDoesNotGrowWithLongData) {
    for (const Placement& placement :
         {Placement::of_full_nodes(1, 128), Placement::of_full_nodes(4, 8)}) {
        for (const Kind kind : {Kind::reduce, Kind::allreduce, Kind::exscan, Kind::alltoall}) {
            const bool swaps = kind == Kind::alltoall;
            EXPECT_LE(make_plan(placement.seen_by(8),
                                {.kind = kind, .in_place = swaps, .size = (swaps ? 8 : 1024) * mib})
                          .scratch_size,
                      20 * mib);
        }
    }
}

TEST(Plans, RanksThatAllShareCoresSwapLongBlocksInLittleScratchMemory) {
    const auto scratch_on = [](int nodes) {
        Placement placement = Placement::of_full_nodes(nodes, 16 / nodes);
        for (auto& seat : placement.seats) {
            seat.shares_cores = true;
        }
        return make_plan(placement.seen_by(3),
                         {.kind = Kind::alltoall, .in_place = true, .size = mib})
            .scratch_size;
    };
    EXPECT_EQ(scratch_on(1), 512 * kib);
    EXPECT_EQ(scratch_on(2), 15 * (128 * kib)) << "the other node may not be crowded";
}

TEST(PlanCache, KeepsRecentPlansWithinItsLimit) {
    const coll::Topology topology = Placement::of_full_nodes(1, 128).seen_by(0);
    const auto cache = std::make_unique<coll::PlanCache>();
    for (std::size_t size = 1; size <= 160; ++size) {
        const Shape shape{.kind = Kind::alltoall, .in_place = true, .size = 4 * mib + size};
        const coll::SharedPlan plan = cache->find(topology, shape, {});
        ASSERT_EQ(cache->find(topology, shape, {}).get(), plan.get());
        ASSERT_EQ(plan->steps.size(), make_plan(topology, shape).steps.size());
        ASSERT_LE(cache->bytes(), coll::PlanCache::most_bytes);
    }
}

}  // namespace
}  // namespace vrdma::test
