// The cost of a search. Each test disguises the entries that an earlier search has passed over as
// the one that is wanted next, so a search that looked at them again would find the wrong one.
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using namespace matching;

constexpr int length = 30'000;

TEST(Queues, NoPostedReceiveIsPassedOverTwice) {
    std::vector<matching::Request> receives(length);
    PostedQueue queue;
    for (int i = 0; i < length; ++i) {
        receives[i].rank = i % 2 == 0 ? 0 : any_source;
        receives[i].tag = i;
        queue.push(receives[i]);
    }
    for (int i = length - 1; i > 0; --i) {
        ASSERT_EQ(queue.take({0, 0, i}), &receives[i]);
        receives[0].tag = i - 1;
    }
    EXPECT_EQ(queue.take({0, 0, 0}), receives.data());
    EXPECT_TRUE(queue.empty());
}

TEST(SizeGuess, ExpectsWhatTheLastReceiveWithThatRoomWasGiven) {
    World world(2, settings_for("shm"));
    const auto pass = [&](std::size_t size, std::size_t room) {
        const Post& receive = world[1].receive({0, 0}, room);
        world[0].send(1, 0, size, 1);
        EXPECT_TRUE(world.finish(receive));
    };
    const SizeGuess& guess = world[1].contexts[0]->likely_size;
    EXPECT_EQ(guess.for_room(9000), 9000U);
    pass(8, 9000);
    pass(100, 100);
    EXPECT_EQ(guess.for_room(9000), 8U);
    EXPECT_EQ(guess.for_room(100), 100U);
    pass(9000, 9000);
    EXPECT_EQ(guess.for_room(9000), 9000U);
}

TEST(Queues, NoUnexpectedMessageIsPassedOverTwice) {
    Pair pair(settings_for("self"));
    Endpoint endpoint(pair.a_to_b, pair.a.transport.services(), 0);
    UnexpectedQueue queue;
    std::vector<Message*> messages;
    for (int i = 0; i < length; ++i) {
        auto message = Message::make(endpoint, tag::eager, {0, i, i}, 0, 0);
        messages.push_back(message.get());
        queue.push(std::move(message));
    }
    for (int i = length - 1; i > 0; --i) {
        const std::array<Pattern, 3> patterns{{{i, i}, {any_source, i}, {i, any_tag}}};
        ASSERT_EQ(queue.find(patterns.at(i % 3)), messages[i]);
        queue.take(*messages[i]);
        messages[0]->envelope = {0, i - 1, i - 1};
    }
    EXPECT_EQ(queue.find({any_source, any_tag}), messages[0]);
}

}  // namespace
}  // namespace vrdma::test
