// The plans of all ranks, run together on a model with no transport. There a send ends only when it
// has been received, and copies to or from a device end as late as they may.
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "ompi/mca/coll/vrdma/plans/collectives.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

using coll::Action;
using coll::Kind;
using coll::Shape;
using coll::Step;
using Sites = std::vector<coll::Topology::Site>;

/// Every byte is an element. The operation is addition.
class Model {
  public:
    struct Member {
        coll::Plan plan;
        std::vector<std::vector<std::uint8_t>> operands;
        std::set<std::uint32_t> on_device;
        std::size_t next = 0;
        std::size_t messages = 0;  // under way
        std::vector<Step> copies;
        std::size_t depth = 0;  // the longest chain of messages that has reached it
    };

    explicit Model(const Sites& its_sites) : sites(its_sites), members(its_sites.size()) {}

    void run() {
        for (bool has_moved = true; has_moved;) {
            has_moved = false;
            for (int rank = 0; rank < static_cast<int>(members.size()); ++rank) {
                has_moved = advance(rank) || has_moved;
            }
        }
        for (Member& member : members) {
            ASSERT_EQ(member.next, member.plan.steps.size()) << "a rank waits for ever";
            ASSERT_EQ(member.messages, 0U) << "a message is never matched";
            end_copies(member);
        }
    }

    const Sites sites;
    std::vector<Member> members;
    std::size_t messages = 0;
    std::size_t bytes_between_nodes = 0;

  private:
    struct Pending {
        Step step;
        std::size_t depth;
        std::vector<std::uint8_t> at_start;  // of a send
    };

    static std::span<std::uint8_t> bytes(Member& member, coll::Place place, std::size_t size) {
        std::vector<std::uint8_t>& operand = member.operands.at(place.operand);
        if (size > 0 && (place.offset > operand.size() || size > operand.size() - place.offset)) {
            throw std::out_of_range("a step reaches outside its operand");
        }
        return {size > 0 ? &operand[place.offset] : nullptr, size};
    }
    static void copy(Member& member, const Step& step) {
        std::ranges::copy(bytes(member, step.source, step.size),
                          bytes(member, step.place, step.size).begin());
    }
    static void end_copies(Member& member) {
        for (const Step& step : std::exchange(member.copies, {})) {
            copy(member, step);
        }
    }

    void match(int from, int to) {
        auto& [sends, receives] = queues_[{from, to}];
        for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
            const Pending& send = sends.front();
            ASSERT_EQ(send.step.size, receives.front().size);
            ASSERT_TRUE(std::ranges::equal(send.at_start,
                                           bytes(members[from], send.step.place, send.step.size)))
                << "data has changed under its send";
            std::ranges::copy(send.at_start,
                              bytes(members[to], receives.front().place, send.step.size).begin());
            members[to].depth = std::max(members[to].depth, send.depth + 1);
            --members[from].messages;
            --members[to].messages;
            ++messages;
            bytes_between_nodes += sites[from].node != sites[to].node ? send.step.size : 0;
        }
    }

    void take(int rank, const Step& step) {
        Member& member = members[rank];
        const auto data = bytes(member, step.place, step.size);
        const bool involves_device = member.on_device.contains(step.place.operand) ||
                                     member.on_device.contains(step.source.operand);
        if (step.action == Action::send) {
            ++member.messages;
            queues_[{rank, step.peer}].first.push_back(
                {step, member.depth, {data.begin(), data.end()}});
            match(rank, step.peer);
        } else if (step.action == Action::receive) {
            ++member.messages;
            queues_[{step.peer, rank}].second.push_back(step);
            match(step.peer, rank);
        } else if (step.action == Action::copy) {
            involves_device ? member.copies.push_back(step) : copy(member, step);
        } else if (step.action == Action::reduce) {
            ASSERT_FALSE(involves_device);
            std::ranges::transform(bytes(member, step.source, step.size), data, data.begin(),
                                   std::plus<>());
        } else if (step.action == Action::join) {
            end_copies(member);
        }
    }

    bool advance(int rank) {
        Member& member = members[rank];
        const std::size_t before = member.next;
        for (; member.next < member.plan.steps.size(); ++member.next) {
            const Step& step = member.plan.steps[member.next];
            if (step.action >= Action::wait && member.messages > 0) {
                break;
            }
            take(rank, step);
        }
        return member.next > before;
    }

    std::map<std::pair<int, int>, std::pair<std::deque<Pending>, std::deque<Step>>> queues_;
};

/// One call on all ranks, with its right results.
class Trial {
  public:
    /// `size` is as in a Shape. If it is `uneven`, each block has a size of its own up to that.
    Trial(const Sites& sites, Kind kind, std::size_t size, bool is_uneven, std::mt19937_64& random)
        : model(sites), random_(random), shape_{kind}, is_uneven_(is_uneven) {
        shape_.size = size;
        shape_.is_coarse = size > 100 * kib && random() % 2 == 0;
        shape_.root = static_cast<int>(random() % ranks_);
        shape_.in_place = kind != Kind::alltoall && kind != Kind::bcast && random() % 3 == 0;
        for (std::size_t i = 0; i < (kind == Kind::alltoall ? ranks_ * ranks_ : ranks_); ++i) {
            sizes_.push_back(!is_uneven ? size : random() % 4 == 0 ? 0 : random() % (size + 1));
            starts_.push_back(starts_.back() + sizes_.back());
        }
        for (std::size_t rank = 0; rank < ranks_; ++rank) {
            prepare(rank);
        }
        model.run();
        for (std::size_t rank = 0; rank < ranks_ && !testing::Test::HasFailure(); ++rank) {
            check(rank);
        }
    }

    Model model;

  private:
    using Data = std::vector<std::uint8_t>;

    /// So many bytes of a rank's contribution, from `start` on.
    static Data given(std::size_t rank, std::size_t start, std::size_t size) {
        Data data(size);
        for (std::size_t i = 0; i < size; ++i) {
            data[i] = ((start + i) * 0x9e3779b1U + rank * 0x85ebca6bU) * 0xc2b2ae35U >> 24U;
        }
        return data;
    }
    [[nodiscard]] Data sum(std::size_t start, std::size_t size) const {
        Data all(size);
        for (std::size_t rank = 0; rank < ranks_; ++rank) {
            std::ranges::transform(given(rank, start, size), all, all.begin(), std::plus<>());
        }
        return all;
    }

    void prepare(std::size_t rank) {
        Model::Member& member = model.members[rank];
        Shape shape = shape_;
        const bool is_root = static_cast<int>(rank) == shape.root;
        shape.in_place = shape.in_place && (shape.kind != Kind::reduce || is_root);
        std::vector<std::size_t> sizes = is_uneven_ ? sizes_ : std::vector<std::size_t>();
        member.operands.resize(3 + (is_uneven_ ? 2 * ranks_ : 0));
        Data& in = member.operands[1];
        Data& out = member.operands[2];
        if (shape.kind == Kind::bcast) {
            out = given(rank, 0, shape.size);
        } else if (shape.kind == Kind::allgather) {
            shape.lists_blocks = is_uneven_ && random_() % 2 == 0;
            give_own_block(member, shape, rank);
        } else if (shape.kind == Kind::alltoall) {
            sizes = give_all_blocks(member, rank);
        } else if (shape.kind != Kind::barrier) {
            const bool scatters = shape.kind == Kind::reduce_scatter;
            (shape.in_place ? out : in) = given(rank, 0, scatters ? starts_.back() : shape.size);
            if (!shape.in_place && (shape.kind != Kind::reduce || is_root)) {
                out.resize(scatters ? sizes_[rank] : shape.size);
            }
        }
        for (std::uint32_t operand = 1; operand < member.operands.size(); ++operand) {
            if (random_() % 4 == 0 && !member.operands[operand].empty()) {
                member.on_device.insert(operand);
            }
        }
        shape.stages_input = member.on_device.contains(shape.in_place ? 2 : 1);
        shape.stages_output = member.on_device.contains(2);
        make_plan(member.plan, coll::Topology(model.sites, static_cast<int>(rank)), shape, sizes);
        member.operands[0].resize(member.plan.scratch_size);
    }

    void give_own_block(Model::Member& member, const Shape& shape, std::size_t rank) {
        const Data own = given(rank, 0, sizes_[rank]);
        member.operands[2].resize(shape.lists_blocks ? 0 : starts_.back());
        for (std::size_t block = 0; block < ranks_ && shape.lists_blocks; ++block) {
            member.operands[3 + block].resize(sizes_[block]);
        }
        if (shape.in_place && !shape.lists_blocks) {
            std::ranges::copy(own, member.operands[2].begin() + starts_[rank]);
        } else {
            member.operands[shape.in_place ? 3 + rank : 1] = own;
        }
    }

    std::vector<std::size_t> give_all_blocks(Model::Member& member, std::size_t rank) {
        if (!is_uneven_) {
            member.operands[1] = given(rank, 0, shape_.size * ranks_);
            member.operands[2].resize(shape_.size * ranks_);
            return {};
        }
        std::vector<std::size_t> sizes(2 * ranks_);
        for (std::size_t peer = 0; peer < ranks_; ++peer) {
            sizes[peer] = sizes_[rank * ranks_ + peer];
            sizes[ranks_ + peer] = sizes_[peer * ranks_ + rank];
            member.operands[3 + peer] = given(rank, peer * shape_.size, sizes[peer]);
            member.operands[3 + ranks_ + peer].resize(sizes[ranks_ + peer]);
        }
        return sizes;
    }

    void check(std::size_t rank) {
        const Model::Member& member = model.members[rank];
        Data found = member.operands[2];
        Data expected;
        if (shape_.kind == Kind::bcast) {
            expected = given(shape_.root, 0, shape_.size);
        } else if (shape_.kind == Kind::reduce_scatter) {
            found.resize(sizes_[rank]);
            expected = sum(starts_[rank], sizes_[rank]);
        } else if (shape_.kind >= Kind::allgather) {
            const bool is_alltoall = shape_.kind == Kind::alltoall;
            for (std::size_t peer = 0; peer < ranks_; ++peer) {
                const Data block =
                    is_alltoall ? given(peer, rank * shape_.size, sizes_[peer * ranks_ + rank])
                                : given(peer, 0, sizes_[peer]);
                std::ranges::copy(block, std::back_inserter(expected));
                if (is_uneven_) {
                    std::ranges::copy(member.operands[3 + peer + (is_alltoall ? ranks_ : 0)],
                                      std::back_inserter(found));
                }
            }
        } else if (!found.empty()) {
            total_ = total_.empty() ? sum(0, shape_.size) : total_;
            expected = total_;
        }
        ASSERT_TRUE(found == expected) << "on rank " << rank;
    }

    std::mt19937_64& random_;
    const std::size_t ranks_ = model.members.size();
    Shape shape_;
    bool is_uneven_;
    std::vector<std::size_t> sizes_;
    std::vector<std::size_t> starts_{0};
    Data total_;
};

Sites full_nodes(std::uint32_t nodes, std::uint32_t ranks_each, bool share_cores = false) {
    Sites sites;
    for (std::uint32_t rank = 0; rank < nodes * ranks_each; ++rank) {
        sites.push_back({rank / ranks_each, 0, share_cores});
    }
    return sites;
}

constexpr std::array kinds_with_data{Kind::bcast,          Kind::reduce,    Kind::allreduce,
                                     Kind::reduce_scatter, Kind::allgather, Kind::alltoall};

TEST(Plans, GiveTheRightResultOnAnyNumberOfRanksAndNodes) {
    std::mt19937_64 random = seeded_random();
    for (std::size_t trial = 0; trial < 160 && !HasFailure(); ++trial) {
        const bool is_long = trial % 8 == 0;
        const std::size_t ranks = 2 + random() % (is_long ? 8 : 63);
        const std::size_t nodes = random() % 3 == 0 ? 1 : 1 + random() % ranks;
        const bool are_dealt_out = random() % 2 == 0;
        const bool share_cores = random() % 2 == 0;
        Sites sites;
        for (std::size_t rank = 0; rank < ranks; ++rank) {
            const std::size_t node = are_dealt_out ? random() % nodes : rank * nodes / ranks;
            sites.push_back({static_cast<std::uint32_t>(node), random() % 3, share_cores});
        }
        const Kind kind = kinds_with_data.at(random() % kinds_with_data.size());
        const bool is_in_blocks = kind >= Kind::reduce_scatter;
        const std::size_t most =
            is_long ? (is_in_blocks ? 100 * kib : 1200 * kib) : (is_in_blocks ? 60 : 12 * kib);
        SCOPED_TRACE("trial " + std::to_string(trial));
        Trial(sites, kind, 1 + random() % most, is_in_blocks && random() % 2 == 0, random);
    }
}

TEST(Plans, GatherLongBlocksOfWhichSomeAreEmpty) {
    std::mt19937_64 random = seeded_random();
    for (std::uint32_t trial = 0; trial < 24 && !HasFailure(); ++trial) {
        Trial(full_nodes(1 + trial % 2, 2 + trial % 3, trial % 4 < 2), Kind::allgather, 60 * kib,
              true, random);
    }
}

TEST(Plans, TakeTwoRoundsAtMostOnlyIfAllRanksShareCores) {
    std::mt19937_64 random = seeded_random();
    for (std::uint32_t ranks = 5; ranks <= 16; ++ranks) {
        for (const bool all_share : {true, false}) {
            Sites sites = full_nodes(1, ranks, true);
            sites.at(random() % ranks).shares_cores = all_share;
            for (const Kind kind : {Kind::allreduce, Kind::allgather}) {
                const bool is_uneven = all_share && kind == Kind::allgather && ranks % 2 == 0;
                const Trial trial(sites, kind, 1 + random() % 100, is_uneven, random);
                const auto depth =
                    std::ranges::max(trial.model.members, {}, &Model::Member::depth).depth;
                EXPECT_EQ(depth <= 2, all_share) << ranks;
            }
        }
    }
}

TEST(Plans, NoRankLeavesABarrierBeforeAllHaveComeToIt) {
    std::mt19937_64 random = seeded_random();
    for (const Sites& sites : {full_nodes(1, 7), full_nodes(1, 7, true), full_nodes(1, 4, true),
                               full_nodes(3, 3), full_nodes(5, 1)}) {
        for (std::size_t late = 0; late < sites.size(); ++late) {
            // Whatever a rank sends depends on what it has received by then.
            std::vector<coll::Plan> plans(sites.size());
            for (std::size_t rank = 0; rank < sites.size(); ++rank) {
                make_plan(plans[rank], coll::Topology(sites, static_cast<int>(rank)), {});
            }
            std::multiset<std::pair<std::size_t, std::size_t>> sent;
            std::vector<std::size_t> next(sites.size());
            for (std::size_t turn = 0; turn < 100 * sites.size(); ++turn) {
                const std::size_t rank = turn % sites.size();
                const Step& step = plans[rank].steps.at(next[rank]);
                const auto message = sent.find({step.peer, rank});
                if (rank == late || (step.action == Action::receive && message == sent.end())) {
                    continue;
                }
                if (step.action == Action::receive) {
                    sent.erase(message);
                } else if (step.action == Action::send) {
                    sent.emplace(rank, step.peer);
                }
                ASSERT_LT(++next[rank], plans[rank].steps.size()) << rank << " has left";
            }
        }
        Trial(sites, Kind::barrier, 0, false, random);
    }
}

TEST(Plans, StepsAndMessagesGrowWithTheLogarithmOfTheRanks) {
    std::mt19937_64 random = seeded_random();
    for (const Sites& sites : {full_nodes(1, 128), full_nodes(1, 96), full_nodes(6, 64)}) {
        const std::size_t rounds = std::bit_width(sites.size() - 1);
        for (const Kind kind : {Kind::barrier, Kind::bcast, Kind::reduce, Kind::allreduce}) {
            const Trial trial(sites, kind, kind == Kind::barrier ? 0 : 8, false, random);
            const bool is_doubled =
                sites.back().node == 0 && kind != Kind::bcast && kind != Kind::reduce;
            EXPECT_LE(trial.model.messages, sites.size() * (is_doubled ? rounds : 3));
            for (const Model::Member& member : trial.model.members) {
                EXPECT_LE(member.depth, 2 * rounds);
                EXPECT_LE(member.plan.steps.size(), 8 * rounds);
            }
        }
    }
}

TEST(Plans, EachByteCrossesToEachOtherNodeOnce) {
    std::mt19937_64 random = seeded_random();
    constexpr std::size_t nodes = 3;
    constexpr std::size_t size = 96 * kib;
    Sites sites = full_nodes(nodes, 4);
    std::ranges::shuffle(sites, random);
    for (const Kind kind : {Kind::bcast, Kind::allreduce, Kind::reduce_scatter, Kind::allgather}) {
        const Trial trial(sites, kind, kind >= Kind::reduce_scatter ? size / sites.size() : size,
                          false, random);
        // An allreduce has its operands to move, and then its result.
        EXPECT_EQ(trial.model.bytes_between_nodes,
                  (nodes - 1) * size * (kind == Kind::allreduce ? 2 : 1));
    }
}

TEST(Plans, ScratchMemoryDoesNotGrowWithALongReduction) {
    for (const Sites& sites : {full_nodes(1, 128), full_nodes(4, 8)}) {
        for (const Kind kind : {Kind::reduce, Kind::allreduce}) {
            coll::Plan plan;
            make_plan(plan, coll::Topology(sites, 8), {.kind = kind, .size = 1024 * mib});
            EXPECT_LE(plan.scratch_size, 20 * mib);
        }
    }
}

}  // namespace
}  // namespace vrdma::test
