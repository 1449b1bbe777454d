// Random traffic among three ranks, checked against a plain model of MPI's ordering rules.
#include <deque>
#include <list>
#include <map>
#include <thread>

#include "bench/cuda.hpp"
#include "doubles/libcuda/standin.hpp"
#include "ompi/mpiext/vrdma/stream_queue.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

using matching::any_source;
using matching::any_tag;

constexpr int ranks = 3;

struct Sent {
    int tag;
    std::size_t size;
    std::uint64_t seed;
};

/// All that went to one rank on one communicator.
struct History {
    std::array<std::list<Sent>, ranks> messages;  // by source, in the order of sending
    std::vector<const Post*> receives;            // in the order of posting
};

bool takes_tag(const Post& receive, int tag) {
    return receive.tag == any_tag ? tag >= 0 : tag == receive.tag;
}

/// The model. In the order of their posting, each receive takes from some source the first message
/// that is left and that it matches. One that stayed unmatched must have had none to take.
void check(History history) {
    for (const Post* receive : history.receives) {
        const auto matches = [&](const Sent& sent) { return takes_tag(*receive, sent.tag); };
        const auto allows = [&](int source) {
            return receive->rank == any_source || receive->rank == source;
        };
        if (receive->outcome == Outcome::cancelled) {
            for (int source = 0; source < ranks; ++source) {
                ASSERT_FALSE(allows(source) &&
                             std::ranges::any_of(history.messages.at(source), matches));
            }
            continue;
        }
        ASSERT_TRUE(allows(receive->status.source));
        auto& left = history.messages.at(receive->status.source);
        const auto sent = std::ranges::find_if(left, matches);
        ASSERT_NE(sent, left.end());
        ASSERT_EQ(receive->status.tag, sent->tag);
        ASSERT_EQ(receive->outcome,
                  sent->size > receive->payload.size ? Outcome::truncated : Outcome::done);
        ASSERT_TRUE(receive->holds(std::min(sent->size, receive->payload.size), sent->seed));
        left.erase(sent);
    }
    for (const auto& left : history.messages) {
        EXPECT_TRUE(left.empty());
    }
}

struct Enqueued {
    int me;
    bool is_send;
    const Post* post;
    streams::StreamQueue::Handle operation;
};

class Traffic {
  public:
    Traffic(const Settings& settings, std::mt19937_64& random, int tags, bool has_gpu)
        : world_(ranks, settings, has_gpu), random_(random), tags_(tags), has_gpu_(has_gpu) {}

    /// From now on, the first communicator's sends and receives are enqueued on a stream of each
    /// rank's.
    void enqueue_on_streams(bool has_kernel) {
        for (int me = 0; me < ranks; ++me) {
            cuda_reg::StreamHandle stream = 0;
            bench::cuda::call("cuStreamCreate", &stream, 1U);
            cuda_reg::Gpu& gpu = *world_[me].rank.registry.gpu();
            cuda_reg::GpuContext& context = *gpu.context_of(stream);
            ASSERT_TRUE(!has_kernel || world_.run([&] {
                return gpu.prepare(context, cuda_reg::Gpu::Facility::kernel) ==
                       cuda_reg::Gpu::State::done;
            }));
            ASSERT_TRUE(
                queues_.emplace_back(world_[me].matcher, context, stream, has_kernel).open());
        }
    }

    /// In each stretch of steps either sends or receives are ahead, so that queues grow long.
    void step(bool sends_lead) {
        const int me = below(ranks);
        const Style style{static_cast<std::size_t>(below(World::communicators)), below(5) == 0,
                          below(6) == 0, below(2) == 0,
                          has_gpu_ && below(2) == 0 ? Place::device : Place::host};
        const int action = below(20);
        if (action < (sends_lead ? 11 : 3)) {
            send(me, style);
        } else if (action < 14) {
            receive(me, pattern(), style);
        } else if (is_enqueued(style) && action < 17) {
            wait_for_one_that_is_over(me);
        } else if (action == 14) {
            probe(me, style);
        } else if (action == 15) {
            claim(me, pattern(), style);
        } else if (action == 16) {
            cancel(me, style.communicator);
        } else {
            world_[me].rank.transport.progress();
        }
    }

    /// How much the ranks' background threads have done so far.
    std::uint64_t background_steps() {
        std::uint64_t steps = 0;
        for (int me = 0; me < ranks; ++me) {
            const std::scoped_lock guard(world_[me].rank.transport.lock());
            steps += world_[me].rank.counters.background_steps;
        }
        return steps;
    }

    void finish_and_check() {
        send_until_enqueued_receives_match();
        for (int pair = 0; pair < ranks * ranks; ++pair) {
            world_.flush(pair / ranks, pair % ranks);
        }
        for (auto& [place, history] : histories_) {
            const auto [me, communicator] = place;
            for (const Post* receive : history.receives) {
                world_[me].matcher.cancel(*const_cast<Post*>(receive));
            }
            for (const int tag : {any_tag, negative_tag}) {
                while (claim(me, {any_source, tag}, {communicator})) {
                }
            }
        }
        for (const Enqueued& call : std::exchange(enqueued_, {})) {
            queues_[call.me].wait({&call.operation, 1});
        }
        await_streams();
        for (int rank = 0; rank < ranks; ++rank) {
            for (const Post& post : world_[rank].posts) {
                ASSERT_TRUE(world_.finish(post));
                ASSERT_NE(post.outcome, Outcome::failed);
            }
            EXPECT_EQ(world_[rank].rank.counters.unmatched_bytes, 0);
        }
        for (const auto& [place, history] : histories_) {
            check(history);
        }
    }

  private:
    static constexpr int negative_tag = -7;
    static constexpr int size_bits = 16;

    int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
    int tag() { return below(10) == 0 ? negative_tag : below(tags_); }
    std::size_t size() { return below(std::size_t{1} << below(size_bits + 1)); }
    std::size_t room() { return below(4) == 0 ? size() : std::size_t{1} << size_bits; }
    Pattern pattern() {
        return {below(4) == 0 ? any_source : below(ranks), below(8) == 0 ? any_tag : tag()};
    }

    [[nodiscard]] bool is_enqueued(Style style) const {
        return !queues_.empty() && style.communicator == 0;
    }

    Post& enqueue(int me, bool is_send, Post& post) {
        const auto message = std::make_shared<streams::Message>(is_send, *post.context, post.rank,
                                                                post.tag, post.payload);
        message->on_end = [&post](const streams::Operation& ended) {
            post.outcome = ended.outcome;
            post.status = ended.status;
            post.ended = true;
        };
        EXPECT_TRUE(queues_[me].start(message));
        enqueued_.push_back({me, is_send, &post, message});
        return post;
    }

    bool is_over(const Enqueued& call) {
        const std::scoped_lock guard(world_[call.me].rank.transport.lock());
        return call.operation->advance(world_[call.me].matcher);
    }

    /// To wait for any other might hold the stream up for ever. Its staging is then used again.
    void wait_for_one_that_is_over(int me) {
        const auto found = std::ranges::find_if(
            enqueued_, [&](const Enqueued& call) { return call.me == me && is_over(call); });
        if (found != enqueued_.end()) {
            EXPECT_TRUE(queues_[me].wait({&found->operation, 1}));
            enqueued_.erase(found);
            await_streams();  // as filling the next buffer waits for all streams
        }
    }

    void await_streams() {
        ASSERT_TRUE(world_.run(
            [&] { return std::ranges::all_of(queues_, &streams::StreamQueue::is_idle); }));
    }

    /// An enqueued receive cannot be cancelled. Each gets a message, though it may not need one.
    void send_until_enqueued_receives_match() {
        for (const Enqueued& call : std::list(enqueued_)) {
            if (!call.is_send && !is_over(call)) {
                const int from = std::max(call.post->rank, 0);
                send(from, call.me,
                     call.post->tag != any_tag ? static_cast<int>(call.post->tag) : 0, {});
                await_streams();
                world_.flush(from, call.me);
            }
        }
        await_streams();
    }

    void send(int me, Style style) {
        const int to = below(ranks);
        send(me, to, tag(), style);
    }

    void send(int me, int to, int its_tag, Style style) {
        const Sent sent{its_tag, size(), ++seeds_};
        histories_[{to, style.communicator}].messages.at(me).push_back(sent);
        if (is_enqueued(style)) {
            Post& post = world_[me].prepare({to, sent.tag}, sent.size, style);
            post.fill(sent.seed);
            enqueue(me, true, post);
        } else {
            world_[me].send(to, sent.tag, sent.size, sent.seed, style);
        }
    }

    Post& receive(int me, Pattern wanted, Style style) {
        Post& post = is_enqueued(style)
                         ? enqueue(me, false, world_[me].prepare(wanted, room(), style))
                         : world_[me].receive(wanted, room(), style);
        histories_[{me, style.communicator}].receives.push_back(&post);
        return post;
    }

    void probe(int me, Style style) {
        const Pattern wanted = pattern();
        World::Member& member = world_[me];
        if (const matching::Probe probe = member.probe(wanted, {style.communicator});
            probe.is_over) {
            const Post& post = receive(me, wanted, style);
            EXPECT_EQ(post.status.source, probe.status.source);
            EXPECT_EQ(post.status.tag, probe.status.tag);
            EXPECT_EQ(post.status.size, std::min(probe.status.size, post.payload.size));
        }
    }

    bool claim(int me, Pattern wanted, Style style) {
        World::Member& member = world_[me];
        matching::Message::Owner message;
        member.probe(wanted, {style.communicator}, &message);
        if (message == nullptr) {
            return false;
        }
        Post& post = member.prepare(wanted, room(), style);
        histories_[{me, style.communicator}].receives.push_back(&post);
        member.matcher.receive(post, std::move(message));
        return true;
    }

    void cancel(int me, std::size_t communicator) {
        auto& receives = histories_[{me, communicator}].receives;
        if (!receives.empty()) {
            const auto chosen = receives.begin() + below(receives.size());
            world_[me].matcher.cancel(*const_cast<Post*>(*chosen));
            if ((*chosen)->ended && (*chosen)->outcome == Outcome::cancelled) {
                receives.erase(chosen);
            }
        }
    }

    World world_;
    std::deque<streams::StreamQueue> queues_;
    std::list<Enqueued> enqueued_;  // and not yet waited for
    std::mt19937_64& random_;
    int tags_;
    bool has_gpu_;
    std::uint64_t seeds_ = 0;
    std::map<std::pair<int, std::size_t>, History> histories_;
};

using Ordering = EveryLane;

TEST_P(Ordering, RandomTrafficMatchesAsTheModelSays) {
    auto random = seeded_random();
    constexpr int steps = 2400;
    for (const int tags : {2, 40}) {
        for (const bool tight : {false, true}) {
            settings.unmatched_limit = tight ? 16 * kib : 4 * mib;
            settings.shm_ring_size = tight ? 4 * kib : 256 * kib;
            Traffic traffic(settings, random, tags, false);
            for (int step = 0; step < steps; ++step) {
                traffic.step(step / (steps / 4) % 3 == 0);
            }
            ASSERT_NO_FATAL_FAILURE(traffic.finish_and_check()) << tags << " tags";
        }
    }
}

TEST_P(Ordering, SoItDoesWithDeviceBuffersExhaustedPoolsAndBackgroundThreads) {
    auto random = seeded_random();
    bench::cuda::select_gpu(0);
    standin_allow_ipc_within_process(true);
    settings.unmatched_limit = 64 * kib;
    settings.shm_ring_size = 32 * kib;
    settings.chunk_size = 4 * kib;
    settings.depth = 1;
    constexpr int steps = 600;
    for (const bool threads : {false, true}) {
        settings.background_progress = settings.cuda_ipc = threads;
        Traffic traffic(settings, random, 4, true);
        for (int step = 0; step < steps || (threads && traffic.background_steps() == 0); ++step) {
            traffic.step(step / (steps / 4) % 3 == 0);
            if (threads && step % 20 == 0) {
                std::this_thread::sleep_for(Millis(1));
            }
        }
        ASSERT_NO_FATAL_FAILURE(traffic.finish_and_check());
    }
    standin_allow_ipc_within_process(false);
}

TEST_P(Ordering, SoItDoesWithEnqueuedCalls) {
    auto random = seeded_random();
    bench::cuda::select_gpu(0);
    settings.unmatched_limit = 64 * kib;
    constexpr int steps = 500;
    for (const bool threads : {false, true}) {
        settings.background_progress = threads;
        Traffic traffic(settings, random, 4, true);
        ASSERT_NO_FATAL_FAILURE(traffic.enqueue_on_streams(threads));
        for (int step = 0; step < steps; ++step) {
            traffic.step(step / (steps / 4) % 3 == 0);
        }
        ASSERT_NO_FATAL_FAILURE(traffic.finish_and_check());
    }
}

INSTANTIATE_TEST_SUITE_P(Every, Ordering, lanes_between_ranks, lane_name);

}  // namespace
}  // namespace vrdma::test
