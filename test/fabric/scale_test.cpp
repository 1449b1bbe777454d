// Many peers: what each costs, flow control, and whole jobs.
#include <malloc.h>
#include <ucontext.h>

#include <csignal>
#include <list>
#include <thread>

#include "doubles/clock.hpp"
#include "doubles/verbs_spy.hpp"
#include "fabric/bare_rail.hpp"
#include "fabric/job.hpp"

namespace vrdma::test {
namespace {

class Job : public Nodes {
  protected:
    Job() { settings.datagrams = false; }  // as most of these tests are about connections

    testing::AssertionResult run_all(const std::function<bool()>& done) {
        return run({}, [&] {
            for (Rank& rank : ranks) {
                rank.transport.progress();
                EXPECT_TRUE(rank.failures.empty()) << rank.failures[0].first.topic;
            }
            if (clock) {
                skip_time(1ms);
            }
            return HasFailure() || done();
        });
    }
    /// Between all ranks of different nodes, with `burst` peers at a time.
    void all_to_all(std::size_t burst, std::size_t size = 8) {
        std::size_t sent = 0;
        std::size_t arrived = 0;
        for (Rank& rank : ranks) {
            rank.on_receive = [&](Peer& from, Bytes message) {
                EXPECT_TRUE(is_message(message, size, from.id * ranks.size() + rank.id));
                ++arrived;
            };
        }
        const std::size_t each = settings.local_ranks;
        for (std::size_t step = 1; step < ranks.size(); ++step) {
            for (Rank& rank : ranks) {
                if (Rank& other = ranks[(rank.id + step) % ranks.size()];
                    other.id / each != rank.id / each) {
                    rank.send(rank.meet(other), size, rank.id * ranks.size() + other.id);
                    ++sent;
                }
            }
            if (step % burst == 0 || step + 1 == ranks.size()) {
                ASSERT_TRUE(run_all([&] { return arrived == sent; })) << arrived << " of " << sent;
            }
        }
        EXPECT_EQ(arrived, ranks.size() * (ranks.size() - each));
    }
    /// With default settings, on one rail.
    void check_short_all_to_alls(std::size_t nodes, std::size_t each, int rounds) {
        settings.datagrams = true;
        launch(nodes, each, 1);
        clock.emplace();
        for (int round = 0; round < rounds; ++round) {
            all_to_all(round % 2 == 0 ? 32 : ranks.size());
        }
        std::uint64_t datagrams = 0;
        std::uint64_t overruns = 0;
        for (const auto& node : devices) {
            datagrams += fabric::traffic(node[0]).datagrams;
            overruns += fabric::traffic(node[0]).overruns;
        }
        std::size_t peak = 0;
        for (const Rank& rank : ranks) {
            EXPECT_EQ(rank.counters.connections, 0U);
            peak = std::max(peak, fabric::process(rank.id).peak);
        }
        std::printf("a rank pins up to %zu KiB; %lu of %lu datagrams found no buffer\n", peak / kib,
                    overruns, datagrams);
        EXPECT_LT(peak, 16 * mib);
        EXPECT_LT(overruns, datagrams / 1000);
    }
    /// Rank 0 and each other exchange a message, all at once.
    void exchange_with_all() {
        Rank& hub = ranks.front();
        for (Rank& rank : others()) {
            hub.send(hub.meet(rank), 8, rank.id);
            rank.send(rank.meet(hub), 8, rank.id);
        }
        ASSERT_TRUE(run_all([&] {
            return hub.inbox.size() == ranks.size() - 1 &&
                   std::ranges::none_of(ranks, [](const Rank& rank) { return rank.inbox.empty(); });
        }));
    }

    std::optional<StoppedClock> clock;
};

TEST_F(Job, ARankPinsLittleAtFirstAndOneQueuePairForEachPeerOfShortMessages) {
    constexpr std::size_t peers = 32;
    launch(peers + 1, 1, 4);
    const std::size_t at_first = fabric::process(0).pinned;
    exchange_with_all();
    const std::size_t each = (fabric::process(0).pinned - at_first) / peers;
    EXPECT_EQ(fabric::process(0).queue_pairs, peers);
    for (const fabric::Device* device : devices[0]) {
        EXPECT_GE(fabric::traffic(device).sends, peers / 4)
            << "the peers are spread over the rails";
    }

    Buffer buffer(Place::host, mib);
    std::size_t for_rdma = 0;
    for (Rank* other : {&ranks[1], &ranks[2]}) {  // the first brings the bounce buffers
        Peer& peer = ranks[0].meet(*other);
        Memory& mine = ranks[0].expose(peer, buffer, Access::local_write);
        const std::size_t before = fabric::process(0).pinned;
        ranks[0].start(Direction::read, peer, mine,
                       other->expose(other->meet(ranks[0]), buffer, Access::remote_read));
        ASSERT_TRUE(run_all([&] { return ranks[0].unfinished == 0; }));
        for_rdma = (fabric::process(0).pinned - before) / 4;
    }
    std::printf("KiB pinned: %zu at first, %zu for a peer's messages, %zu for its RDMA on a rail\n",
                at_first / kib, each / kib, for_rdma / kib);
    if (fabric::usual_profile() <= fabric::Profile::mlx5_infiniband) {
        EXPECT_LE(at_first, 4 * mib);
        EXPECT_LE(each, 32 * kib);
    }
}

TEST_F(Job, OfSixtyFourSendersToASlowReceiverHardlyAnyFindsItNotReadyAndNoneStarves) {
    constexpr std::size_t senders = 64;
    constexpr std::size_t count = 300;
    launch(senders + 1, 1, 1);
    std::vector<std::size_t> arrived(ranks.size());
    std::size_t total = 0;
    std::size_t least_at_half = 0;
    ranks[0].on_receive = [&](Peer& from, Bytes message) {
        EXPECT_TRUE(is_message(message, 100, arrived[from.id]++));
        if (++total == senders * count / 2) {
            least_at_half = *std::min_element(arrived.begin() + 1, arrived.end());
        }
    };
    for (Rank& rank : others()) {
        for (std::size_t i = 0; i < count; ++i) {
            rank.send(rank.meet(ranks[0]), 100, i);
        }
    }
    // The receiver is elsewhere until all have connected. Then it takes one turn to their each one.
    ASSERT_TRUE(run({}, [&] {
        return std::ranges::count_if(others(), [](Rank& rank) {
                   rank.transport.progress();
                   return rank.counters.connections > 0;
               }) == senders;
    }));
    ASSERT_TRUE(run_all([&] { return total == senders * count; }));
    const fabric::Traffic traffic = fabric::traffic(devices[0][0]);
    std::printf(
        "%lu of %lu sends found no buffer; at half time the slowest sender was at %zu of %zu\n",
        traffic.not_ready, traffic.sends, least_at_half, count);
    EXPECT_LT(traffic.not_ready, traffic.sends / 100);
    EXPECT_GT(least_at_half, count / 5);
}

TEST_F(Job, ACompletionQueueHoldsEveryRequestThoughAllFailAtOnce) {
    settings.max_registered = 3 * mib;  // for a short one
    launch(12, 1, 1);
    exchange_with_all();
    fabric::set_link(devices[0][0], Link::silent);
    for (Rank& rank : others()) {
        for (int i = 0; i < 100; ++i) {
            ranks[0].send(ranks[0].meet(rank), 8, 0);
        }
    }
    fabric::set_link(devices[0][0], Link::down);  // the stand-in aborts on an overflow
    ASSERT_TRUE(run_all([&] { return ranks[0].counters.failures > 0; }));
    fabric::set_link(devices[0][0], Link::up);
    EXPECT_TRUE(run_all([&] {
        return std::ranges::all_of(others(), [](Rank& rank) { return rank.inbox.size() == 101; });
    }));
}

TEST_F(Job, With8MibOfMemlockARankServes512PeersByClosingIdleConnections) {
    settings.max_registered = memlock = 8 * mib;
    launch(9, 57, 1);
    exchange_with_all();
    EXPECT_GT(ranks[0].counters.idle_closes, 300U);
    EXPECT_EQ(ranks[0].counters.failures, 0U);
}

TEST_F(Job, IdleConnectionsMakeRoomAlsoWhereOthersHaveTakenTheLockedMemory) {
    memlock = 4 * mib;
    launch(4, 32, 1);
    exchange_with_all();
    EXPECT_GT(ranks[0].counters.idle_closes, 0U);
}

TEST_F(Job, NoAtomicOperationIsLostToTheClosingOfIdleConnections) {
    settings.max_registered = memlock = 2 * mib;
    launch(24, 1, 1);
    Buffer word(Place::host, 8);
    const Memory& window = ranks[0].expose(ranks[0].meet(ranks[1]), word, Access::all);
    auto random = seeded_random();
    std::size_t started = 0;
    ASSERT_TRUE(run_all([&] {
        Rank& rank = ranks[1 + random() % (ranks.size() - 1)];
        if (rank.unfinished == 0 && ranks[0].counters.idle_closes < 60) {
            rank.start(Atomic{1, 1, 0}, rank.meet(ranks[0]), window);
            ++started;
        }
        std::this_thread::sleep_for(500us);
        return ranks[0].counters.idle_closes >= 60 &&
               std::ranges::all_of(ranks, [](Rank& each) { return each.unfinished == 0; });
    }));
    EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(word.data()), started);
}

TEST_F(Job, AnAllToAllFinishesWithinTheDevicesQueuePairs) {
    max_qp = 64;
    launch(8, 8, 4);
    all_to_all(ranks.size());
    EXPECT_GT(ranks[0].counters.idle_closes, 0U);
}

TEST_F(Job, RepeatedAllToAllsMakeNoConnection) {
    max_qp = 64;
    check_short_all_to_alls(8, 8, 20);
    all_to_all(8, 5000);
    EXPECT_EQ(total(&Counters::connections), 0U);
}

TEST_F(Job, SendersToOneRootDoNotConnectThoughEachHasNoOtherPeer) {
    settings.datagrams = true;
    launch(65, 1, 1);
    for (std::size_t round = 1; round <= 40; ++round) {
        for (Rank& rank : others()) {
            rank.send(rank.meet(ranks[0]), 8, round);
        }
        ASSERT_TRUE(run_all([&] { return ranks[0].inbox.size() == 64 * round; }));
    }
    EXPECT_EQ(ranks[0].counters.connections, 0U);
}

TEST_F(Job, TheSharedReceiveQueueGrowsBeforeAGatherFindsItEmpty) {
    launch(101, 1, 1);
    exchange_with_all();
    for (std::size_t round = 1; round <= 4; ++round) {
        for (Rank& rank : others()) {
            rank.send(rank.meet(ranks[0]), 8, 0);
            for (std::size_t i = 1; i < std::min<std::size_t>(round, 3); ++i) {
                rank.send(rank.meet(ranks[0]), 8, 0);
            }
            rank.transport.progress();  // while the root is elsewhere
        }
        const Millis until = now() + 50ms;
        ASSERT_TRUE(run_all([&] { return now() > until; }));
    }
    EXPECT_TRUE(run_all([&] { return ranks[0].inbox.size() == 1000; }));
    EXPECT_EQ(fabric::traffic(devices[0][0]).not_ready, 0U);
}

TEST_F(Job, ARankOf512FullNodesPinsUnder32MibWithAllItsPoolsAndPlacesInUse) {
    settings.datagrams = true;
    job_ranks = 512 * 128;
    launch(2, 128, 1);
    clock.emplace();
    Rank& rank = ranks[0];
    std::size_t sent = 0;
    std::size_t arrived = 0;
    for (Rank& each : ranks) {
        each.on_receive = [&](Peer& /*from*/, Bytes /*message*/) { ++arrived; };
    }
    const auto send = [&](Rank& from, Rank& to, std::size_t size, int count) {
        for (Peer& peer = from.meet(to); count > 0; --count, ++sent) {
            from.send(peer, size, 0);
        }
    };
    auto growth = [last = std::size_t{0}](const char* what) mutable {
        const std::size_t peak = fabric::process(0).peak;
        std::printf("KiB pinned %s: %zu\n", what, (peak - last) / kib);
        return peak - std::exchange(last, peak);
    };
    growth("at first");

    for (const auto& [size, count] : {std::pair(8 * kib, 6), {kib, 10}, {8, 40}}) {
        for (std::size_t other = 128; other < ranks.size(); ++other) {
            send(rank, ranks[other], size, count);
        }
        ASSERT_TRUE(run_all([&] { return arrived == sent; }));
    }
    EXPECT_GT(growth("for send buffers"), 4 * mib);

    Lane& lane = rank.meet(ranks[128]).lane;
    for (cuda_reg::Pool* pool : {&lane.outbound(), &lane.inbound()}) {
        std::vector<cuda_reg::Buffer*> taken;
        while (cuda_reg::Buffer* buffer = pool->take()) {
            taken.push_back(buffer);
        }
        std::ranges::for_each(taken, cuda_reg::Pool::give);
    }
    EXPECT_GT(growth("for bounce buffers"), 4 * mib);

    // One peer after another earns a place and uses RDMA, until one is turned away.
    Buffer word(Place::host, 8);
    std::size_t next = 128;
    for (bool has_place = true; has_place; ++next) {
        Rank& other = ranks.at(next);
        send(other, rank, 8, 2100);
        ASSERT_TRUE(run({&rank, &other}, [&] { return arrived == sent; }));
        Peer& peer = rank.meet(other);
        has_place = lane.can_copy(peer);
        Memory& mine = rank.expose(peer, word, Access::local_write);
        rank.start(Direction::read, peer, mine,
                   other.expose(other.meet(rank), word, Access::remote_read));
        ASSERT_TRUE(run({&rank, &other}, [&] { return rank.unfinished == 0; }));
        BtlFace(rank.transport).deregister_memory(mine);
    }
    for (std::size_t other = 128; other < next; ++other) {
        send(ranks[other], rank, 8, 8);  // so that the shared receive queue runs low
        ranks[other].transport.progress();
    }
    ASSERT_TRUE(run_all([&] { return arrived == sent; }));
    growth("for connections");
    const fabric::Process process = fabric::process(0);
    std::printf("KiB pinned in all, with %zu queue pairs: %zu\n", process.queue_pairs,
                process.peak / kib);
    EXPECT_EQ(process.queue_pairs, fabric::usual_profile() == fabric::Profile::irdma ? 16U : 96U);
    EXPECT_LE(process.peak, 32 * mib);
}

/// A job that is too large for every peer to have a connection, in which a rank has room for one.
class CrowdedJob : public Job {
  protected:
    CrowdedJob() {
        settings.datagrams = true;
        settings.connected_peers = 1;
        launch(3, 1, 1);
        clock.emplace();
    }

    /// Has rank 0 get 1 MiB from that rank, and returns whether it came by RDMA.
    bool get_from(Rank& owner) {
        Rank& rank = ranks[0];
        const std::uint64_t before = rank.counters.verbs[TransferPath::direct].count;
        Peer& peer = rank.meet(owner);
        from_.fill(0, mib, ++seed_);
        Memory& mine = rank.expose(peer, to_, Access::local_write);
        Memory& theirs = owner.expose(owner.meet(rank), from_, Access::remote_read);
        rank.start(Direction::read, peer, mine, theirs);
        EXPECT_TRUE(run_all([&] { return rank.unfinished == 0; }));
        EXPECT_EQ(to_.check(0, mib, seed_), std::nullopt);
        BtlFace(rank.transport).deregister_memory(mine);
        BtlFace(owner.transport).deregister_memory(theirs);
        return rank.counters.verbs[TransferPath::direct].count > before;
    }
    /// Returns how many gets it takes until one comes by RDMA, up to 1,000.
    int gets_to_connect(Rank& owner) {
        int gets = 0;
        for (; gets < 1000 && !get_from(owner); ++gets) {
        }
        return gets;
    }
    /// The program computes for minutes.
    void pause() {
        const Millis until = now() + 100ms;
        ASSERT_TRUE(run_all([&] { return now() > until; }));
        skip_time(2min);
    }

  private:
    Buffer from_{Place::host, mib};
    Buffer to_{Place::host, mib};
    std::uint64_t seed_ = 0;
};

TEST_F(CrowdedJob, APairConnectsOnceItsTrafficHasPaidAndYieldsOnlyToAFarBusierOne) {
    const int first = gets_to_connect(ranks[1]);
    EXPECT_GE(first, 3);
    EXPECT_LE(first, 20);
    for (int round = 0; round < 3; ++round) {
        pause();
        for (int i = 0; i < 5; ++i) {
            EXPECT_FALSE(get_from(ranks[2]));
        }
        for (int i = 0; i < 5; ++i) {
            EXPECT_TRUE(get_from(ranks[1]));
        }
    }
    EXPECT_EQ(total(&Counters::idle_closes), 0U);

    const int second = gets_to_connect(ranks[2]);
    EXPECT_GT(second, 400);
    EXPECT_LT(second, 600);
    EXPECT_EQ(ranks[0].counters.idle_closes, 2U) << "one for messages, and one for RDMA";
    EXPECT_FALSE(get_from(ranks[1]));
    EXPECT_EQ(total(&Counters::failures), 0U);
}

TEST_F(Job, ANodesRanksAreSpreadOverTheCompletionVectors) {
    launch(1, 4, 1);
    EXPECT_EQ(fabric::traffic(devices[0][0]).completion_vectors.size(), 4U);
}

/// These take minutes and gigabytes.
using LargeJob = Job;

TEST_F(LargeJob, AnAllToAllWith512PeersFinishesIn8MibOfMemlock) {
    settings.max_registered = memlock = 8 * mib;
    launch(17, 32, 1);
    all_to_all(64);
    EXPECT_GT(ranks[0].counters.idle_closes, 0U);
}

/// Any number of peers behind one control port, which accept connections and take messages.
class Crowd {
  public:
    explicit Crowd(const Settings& settings) : bare_(settings) {}

    [[nodiscard]] Address address_of(PeerId id) const {
        return {wire_version,
                static_cast<std::uint32_t>(bare_.rail.settings.max_message),
                0,
                0,
                0,
                1,
                0,
                1,
                {},
                {id, 0, 1, {bare_.port.address()}}};
    }
    void serve() {
        verbs::Rail& rail = bare_.rail;
        bare_.port.receive(
            [this](Bytes datagram) { answer(decode<verbs::ControlMessage>(datagram).value()); });
        for (rail.poll(); const ibv_wc* done = rail.next_completion();) {
            if (verbs::work_kind(done->wr_id) == verbs::Work::receive) {
                rail.receives->recycle(done->wr_id);
                ibv_send_wr acknowledgement{};
                acknowledgement.opcode = IBV_WR_SEND_WITH_IMM;
                acknowledgement.imm_data = 1U << 8U;
                arrived +=
                    done->byte_len > 0 && rail.find(done->qp_num)->post(acknowledgement) ? 1 : 0;
            }
        }
    }

    std::size_t arrived = 0;

  private:
    void answer(verbs::ControlMessage message) {
        using Kind = verbs::ControlMessage::Kind;
        const verbs::Address theirs =
            std::exchange(message.address, address_of(message.secret).verbs);
        message.from = std::exchange(message.secret, theirs.secret);
        if (message.kind == Kind::request) {
            const auto [entry, added] =
                connections_.try_emplace(message.from, bare_.rail, message.route, 1);
            if (added) {
                entry->second.to_rts(theirs.ports[0], message.end);
                bare_.rail.add(entry->second.number(), entry->second);
            }
            message.end = entry->second.end();
        } else if (message.kind != Kind::probe) {
            return;
        }
        message.kind = message.kind == Kind::request ? Kind::accept : Kind::probe_reply;
        bare_.port.send(theirs.ports[0], encode(message));
    }

    BareRail bare_;
    std::map<PeerId, verbs::Connection> connections_;
};

std::size_t heap() {
    const struct mallinfo2 use = mallinfo2();
    return use.uordblks + use.hblkhd;
}

#ifdef __x86_64__
volatile std::size_t steps = 0;

/// Counted by the processor's trap flag, so that load on the machine cannot change it.
std::size_t instructions_of_idle_progress(Rank& rank) {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t* cause, void* context) {
        steps = steps + 1;
        constexpr greg_t trap_flag = 0x100;
        greg_t& flags = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL];
        if (steps > 10'000) {  // far too many, and each is slow
            flags &= ~trap_flag;
        } else if (cause->si_code == SI_TKILL) {
            flags ^= trap_flag;
        }
    };
    sigaction(SIGTRAP, &action, nullptr);
    std::size_t least = SIZE_MAX;
    for (int i = 0; i < 10; ++i) {
        steps = 0;
        raise(SIGTRAP);
        rank.transport.progress();
        raise(SIGTRAP);
        least = std::min(least, std::size_t{steps});
    }
    return least;
}
#else
std::size_t instructions_of_idle_progress(Rank& /*rank*/) {
    ADD_FAILURE() << "instructions are counted by x86's trap flag";
    return 0;
}
#endif

using Scale = Cluster;

// The heap holds the stand-in's objects and the crowd's too, so what it shows is an upper bound.
TEST_F(Scale, AFloodOfControlMessagesLeavesTimeForOtherWork) {
    BareRail bare(settings);
    const std::array<std::byte, 8> datagram{};
    std::size_t taken = 0;
    bare.port.send(bare.port.address(), datagram);
    EXPECT_TRUE(bare.port.receive([&](Bytes /*arrived*/) {
        if (++taken < 5000) {
            bare.port.send(bare.port.address(), datagram);
        }
    }));
    EXPECT_LT(taken, 5000U);
}

TEST_F(Scale, TenThousandPeersCostLittleEachAndNothingWhileIdle) {
    constexpr std::size_t count = 10'000;
    settings.datagrams = false;
    settings.ack_timeout = 20;
    Rank rank(1, settings);
    Crowd crowd(settings);
    std::vector<Peer*> peers(count);
    const std::size_t at_start = heap();
    for (std::size_t i = 0; i < count; ++i) {
        peers[i] = rank.transport.add_peer(i + 2, encode(crowd.address_of(i + 2)));
    }
    const std::size_t when_known = heap();
    EXPECT_EQ(verbs_counts().queue_pairs, 0U);

    const auto greet_up_to = [&](std::size_t end) {
        for (std::size_t i = crowd.arrived; i < end; ++i) {
            rank.send(*peers[i], 8, i);
        }
        Millis last_event = now();
        return run({}, [&] {
            crowd.serve();
            const Millis time = now();
            if (rank.transport.progress() > 0 || crowd.arrived < end) {
                last_event = now();
            }
            return time > last_event + 600ms;
        });
    };
    ASSERT_TRUE(greet_up_to(1));
    const std::size_t with_one = instructions_of_idle_progress(rank);
    const std::size_t pinned = rank.registry.pinned();
    ASSERT_TRUE(greet_up_to(count));  // all at once, as in a first all-to-all
    ASSERT_EQ(rank.counters.failures, 0U);
    const std::size_t with_all = instructions_of_idle_progress(rank);

    std::printf(
        "bytes a peer: %zu known, %zu connected; idle instructions: %zu with one, %zu with all\n",
        (when_known - at_start) / count, (heap() - at_start) / count, with_one, with_all);
    EXPECT_GT(when_known, at_start);
    EXPECT_LT(when_known - at_start, 336 * count);
    EXPECT_LT(heap() - at_start, 16 * kib * count);
    EXPECT_LE(rank.registry.pinned(), pinned + 1568 * kib)
        << "only the smallest send buffers have grown";
    EXPECT_GT(with_one, 10U);
    EXPECT_EQ(with_all, with_one);
    EXPECT_TRUE(rank.failures.empty());
}

TEST(ScaleOfANode, AnIdlePollTakesNoMoreInstructionsWith256RanksThanWithTwo) {
    Settings settings = settings_for("shm");
    settings.local_ranks = 256;
    settings.shm_ring_size.reset();
    const cuda_reg::Options no_cuda{.load_cuda = false, .warn = nullptr};
    Rank rank(1, settings, no_cuda);
    std::list<Rank> others;
    const auto hear_from = [&](PeerId id) {
        Rank& other = others.emplace_back(id, settings, no_cuda);
        other.send(other.meet(rank), 8, 0);
        return run({&rank}, [&] { return rank.inbox.size() == others.size(); });
    };
    ASSERT_TRUE(hear_from(2));
    const std::size_t with_two = instructions_of_idle_progress(rank);
    for (PeerId id = 3; id <= 256; ++id) {
        ASSERT_TRUE(hear_from(id));
    }
    for (Rank& other : others) {
        other.send(other.meet(rank), 8, 0);
    }
    ASSERT_TRUE(run({&rank}, [&] { return rank.inbox.size() == 2 * others.size(); }));
    // A ring is polled until several sweeps have found it quiet, which takes calls as well as time.
    for (int sweep = 0; sweep < 20; ++sweep) {
        const Nanos end = exact_now() + 1ms;
        int calls = 0;
        ASSERT_TRUE(run({&rank}, [&] { return exact_now() > end && ++calls > 2000; }));
    }
    EXPECT_LE(instructions_of_idle_progress(rank), with_two);
}

}  // namespace
}  // namespace vrdma::test
