// Atomic operations on every lane, on pinned, unpinned and device words.
#include <set>

#include "bench/cuda.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

class Atomics : public EveryLane {
  protected:
    Atomics() { bench::cuda::select_gpu(0); }

    template <typename Check>
    void on_each_kind_of_word(Check check) {
        for (const auto& [place, can_pin] :
             {std::pair(Place::host, true), std::pair(Place::host, false),
              std::pair(Place::device, false)}) {
            Pair pair(settings);
            pair.a.can_pin = can_pin;
            Buffer word(place, 8);
            word.write(0, encode(std::uint64_t{0}));
            check(pair, pair.a.expose(pair.a_to_b, word, Access::all));
            std::uint64_t value = 0;
            word.read(0, std::as_writable_bytes(std::span(&value, 1)));
            values.insert(value);
        }
    }

    std::set<std::uint64_t> values;  // that the words ended with
};
INSTANTIATE_TEST_SUITE_P(Every, Atomics, every_lane, lane_name);

TEST_P(Atomics, AdditionsByThePeerAndTheOwnerEachSeeADifferentValue) {
    on_each_kind_of_word([](Pair& pair, const Memory& window) {
        std::vector<const Operation*> additions;
        Peer& itself = pair.a.meet(pair.a);
        for (int i = 0; i < 100; ++i) {
            additions.push_back(&pair.b.start(Atomic{1, 3, 0}, pair.b_to_a, window));
            additions.push_back(&pair.a.start(Atomic{1, 3, 0}, itself, window));
        }
        ASSERT_TRUE(pair.settle());
        std::set<std::uint64_t> seen;
        for (const Operation* addition : additions) {
            seen.insert(addition->old_word);
        }
        EXPECT_EQ(seen.size(), 200U);
    });
    EXPECT_EQ(values, std::set<std::uint64_t>{600});
}

TEST_P(Atomics, ASwapHappensOnlyIfTheWordMatches) {
    on_each_kind_of_word([](Pair& pair, const Memory& window) {
        for (const auto& [atomic, old] :
             {std::pair(Atomic{0, 7, 1}, 0UL), std::pair(Atomic{0, UINT64_MAX - 1, 0}, 0UL),
              std::pair(Atomic{0, 9, 0}, UINT64_MAX - 1)}) {
            const Operation& swap = pair.b.start(atomic, pair.b_to_a, window);
            ASSERT_TRUE(pair.settle());
            EXPECT_EQ(swap.old_word, old);
        }
    });
    EXPECT_EQ(values, std::set{UINT64_MAX - 1});
}

TEST_P(Atomics, AreRefusedOutsideTheWindow) {
    on_each_kind_of_word([](Pair& pair, Memory window) {
        window.base += 4096;
        const Operation& addition = pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, window);
        ASSERT_TRUE(pair.settle());
        EXPECT_EQ(addition.result, Result::failed);
        EXPECT_TRUE(pair.b.failed_with("refused"));
    });
    EXPECT_EQ(values, std::set<std::uint64_t>{0});
}

}  // namespace
}  // namespace vrdma::test
