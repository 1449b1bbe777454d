// What is particular to shared memory.
#include <sys/shm.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <list>
#include <thread>

#include "doubles/forbid.hpp"
#include "unit/world.hpp"

namespace vrdma::test {
namespace {

/// A rank in a process of its own that never calls progress.
class Child {
  public:
    Child() {
        std::array<int, 2> ends{};
        EXPECT_EQ(pipe(ends.data()), 0);
        pid_ = fork();
        if (pid_ == 0) {
            const Rank rank(2, settings_for("shm"));
            address = rank.transport.lanes().address();
            _exit(write(ends[1], &address, sizeof address) > 0 ? pause() : 1);
        }
        EXPECT_EQ(read(ends[0], &address, sizeof address), sizeof address);
        close(ends[0]);
        close(ends[1]);
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child() {
        kill(pid_, SIGKILL);
        waitpid(pid_, nullptr, 0);
    }

    Address address{};

  private:
    pid_t pid_;
};

TEST(Segment, IsPrivateToTheUserAndGoneAfterAKill) {
    std::optional<Child> child(std::in_place);
    const int segment = child->address.shm.segment;
    shmid_ds status{};
    ASSERT_EQ(shmctl(segment, IPC_STAT, &status), 0);
    EXPECT_EQ(status.shm_perm.mode & 0777U, 0600U);
    child.reset();
    EXPECT_NE(shmctl(segment, IPC_STAT, &status), 0);
}

TEST(Segment, HasSmallerRingsForOtherJobsAndNoneThatOverlap) {
    Settings settings = settings_for("shm");
    settings.local_ranks = 3;
    settings.shm_ring_size = 2048 * kib;
    const shm::Segment own(settings);
    const shm::Segment segment(own.address());
    const std::byte* end = nullptr;
    for (std::size_t claim = 0; claim < segment.claims().size(); ++claim) {
        const std::size_t capacity = segment.rings(claim).capacity;
        EXPECT_EQ(capacity, claim < 3 ? 2048 * kib : 64 * kib);
        ASSERT_GE(segment.ring(claim), end);
        end = segment.ring(claim) + RingLayout::footprint(capacity, settings.max_message);
    }
    EXPECT_GE(segment.slots(), end);
    EXPECT_LT(segment.slots() - segment.ring(0), 80 * kib * kib);
}

std::size_t address_space() {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * cuda_reg::whole_pages(1);
}

TEST(AddressSpace, ARankThatTalksTo127OthersOnItsNodeAddsUnder768MibOfAddressSpace) {
    Settings settings = settings_for("shm");
    settings.local_ranks = 128;
    settings.shm_ring_size.reset();
    const cuda_reg::Options no_cuda{.load_cuda = false, .warn = nullptr};
    std::list<Rank> others;
    for (PeerId id = 2; id <= 128; ++id) {
        others.emplace_back(id, settings, no_cuda);
    }
    // What the others map of this rank's is counted too.
    const std::size_t before = address_space();
    Rank rank(1, settings, no_cuda);
    for (Rank& other : others) {
        rank.send(rank.meet(other), 16 * kib, 0);
        other.send(other.meet(rank), 16 * kib, 0);
        ASSERT_TRUE(run({&rank, &other}, [&] { return !other.inbox.empty(); }));
    }
    EXPECT_EQ(rank.inbox.size(), 127);
    EXPECT_LT(address_space() - before, 768 * mib);
}

TEST(Shm, AKilledPeerGivesAnErrorWhetherOrNotWeHadWrittenToIt) {
    for (const bool written : {false, true}) {
        std::optional<Child> child(std::in_place);
        Rank rank(1, settings_for("shm"));
        Peer& peer = *rank.transport.add_peer(2, encode(child->address));
        if (written) {
            rank.send(peer, 1, 0);
        }
        child.reset();
        for (int i = 0; i < 100; ++i) {
            rank.send(peer, 16 * kib, 0);
        }
        ASSERT_TRUE(run({&rank}, [&] { return rank.unsent == 0; }));
        EXPECT_TRUE(rank.failed_with("neighbour-lost"));
    }
}

TEST(Shm, APeerThatDiesWithinItsPartOfACopyGivesAnError) {
    Buffer window(Place::host, 64);  // which the child has too
    std::optional<Child> child(std::in_place);
    const shm::Segment theirs(child->address.shm);
    Rank rank(1, settings_for("shm"));
    Peer& peer = *rank.transport.add_peer(2, encode(child->address));
    Memory& memory = rank.expose(peer, window, Access::all);
    const Operation& put = rank.start(Direction::write, peer, memory, memory);
    constexpr std::uint64_t taken = 1;
    ASSERT_GT(theirs.claims()[0].offers[0].exchange(taken), taken);
    child.reset();
    ASSERT_TRUE(run({&rank}, [&] { return put.reported.load(); }));
    EXPECT_EQ(put.result, Result::failed);
    EXPECT_TRUE(rank.failed_with("neighbour-lost"));
}

TEST(Shm, APutThatCarriesItsDataIsRefusedOutsideTheWindow) {
    Pair pair(settings_for("shm"));
    pair.connect();
    Buffer target(Place::host, 128);
    Buffer source(Place::host, 64);
    target.fill(0, 128, 1);
    Memory theirs =
        BtlFace(pair.a.transport).register_memory(&pair.a_to_b, target.data(), 64, Access::all);
    theirs.base += 1;
    const Operation& put =
        pair.b.start(Direction::write, pair.b_to_a,
                     pair.b.expose(pair.b_to_a, source, Access::local_read), theirs);
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(put.result, Result::failed);
    EXPECT_TRUE(pair.b.failed_with("refused"));
    EXPECT_EQ(target.check(0, 128, 1), std::nullopt);
}

TEST(Shm, AServerOutlastsMoreClientsThanItHasRingsAndKeepsNoneOfTheirMemory) {
    Rank server(1, settings_for("shm"));
    server.on_receive = [&](Peer& from, Bytes message) {
        EXPECT_TRUE(is_message(message, 5000, job_of(from.id)));
        server.send(from, 1, 0);
    };
    std::vector<int> segments;
    for (PeerId job = 1; job <= 300; ++job) {
        Rank client(job << 32U, settings_for("shm"));
        segments.push_back(client.transport.lanes().address().shm.segment);
        client.send(client.meet(server), 5000, job);
        ASSERT_TRUE(run({&server, &client},
                        [&] { return client.inbox.size() + client.failures.size() > 0; }));
        ASSERT_TRUE(client.failures.empty()) << job;
    }
    shmid_ds status{};
    EXPECT_LE(
        std::ranges::count_if(segments, [&](int id) { return shmctl(id, IPC_STAT, &status) == 0; }),
        1);
}

TEST(Shm, StagesLargeMessagesOnceCmaTurnsOutToBeForbidden) {
    Pair pair(settings_for("shm"));
    Buffer from(Place::host, 3 * mib);
    Buffer to(Place::host, from.size());
    ASSERT_EQ(pair.move(Direction::read, from, to), Result::done);
    from.fill(0, from.size(), 1);
    std::thread([&] {
        ASSERT_TRUE(forbid_cma());
        EXPECT_EQ(pair.move(Direction::read, from, to), Result::done);
    }).join();
    EXPECT_EQ(to.check(0, to.size(), 1), std::nullopt);
    EXPECT_EQ(pair.b.counters.shm[TransferPath::direct].bytes, from.size());
    EXPECT_EQ(pair.b.counters.shm[TransferPath::staged].bytes, from.size());
}

TEST(Shm, ALargeReadIsRightWhetherTheOwnerHelpsFailsToOrIsAway) {
    enum class Owner { helps, fails, away };
    for (const Owner owner : {Owner::helps, Owner::fails, Owner::away}) {
        Pair pair(settings_for("shm"));
        pair.b.send(pair.b_to_a, 1, 0);  // opens the ring that offers travel on
        Buffer from(Place::host, 4 * mib + 1);
        Buffer to(Place::host, from.size());
        ASSERT_EQ(pair.move(Direction::read, to, from), Result::done);
        pair.a.transport.progress();
        const Memory& theirs = pair.a.expose(pair.a_to_b, from, Access::remote_read);
        Memory& mine = pair.b.expose(pair.b_to_a, to, Access::local_write);
        const std::jthread helper([&](const std::stop_token& stop) {
            ASSERT_TRUE(owner != Owner::fails || forbid_cma());
            while (owner != Owner::away && !stop.stop_requested()) {
                pair.a.transport.progress();
            }
        });
        for (std::uint64_t seed = 0; seed < 20; ++seed) {
            from.fill(0, from.size(), seed);
            pair.b.start(Direction::read, pair.b_to_a, mine, theirs);
            ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
            ASSERT_EQ(to.check(0, to.size(), seed), std::nullopt);
        }
    }
}

TEST(Shm, BatchesOfGetsAndPutsAreRightWhetherTheOwnerHelpsOrIsAway) {
    auto random = seeded_random();
    for (const bool helps : {true, false}) {
        Pair pair(settings_for("shm"));
        pair.connect();
        const std::jthread helper([&](const std::stop_token& stop) {
            while (helps && !stop.stop_requested()) {
                pair.a.transport.progress();
            }
        });
        for (const std::size_t largest : {8UL, 2 * kib, 100 * kib}) {
            std::list<Buffer> buffers;
            std::vector<const Buffer*> targets;
            for (std::uint64_t seed = 0; seed < 150; ++seed) {
                const std::size_t size = 1 + random() % largest;
                Buffer& from = buffers.emplace_back(Place::host, size);
                Buffer& to = buffers.emplace_back(Place::host, size);
                from.fill(0, size, seed);
                targets.push_back(&to);
                const bool get = seed % 80 > 75;
                const Memory& theirs = pair.a.expose(pair.a_to_b, get ? from : to, Access::all);
                pair.b.start(get ? Direction::read : Direction::write, pair.b_to_a,
                             pair.b.expose(pair.b_to_a, get ? to : from, Access::all), theirs);
            }
            ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
            for (std::uint64_t seed = 0; seed < targets.size(); ++seed) {
                ASSERT_EQ(targets[seed]->check(0, targets[seed]->size(), seed), std::nullopt);
            }
        }
    }
}

TEST(Shm, AnOwnerThatKeepsUpMakesAllOfALongRunOfShortPuts) {
    for (const std::size_t size : {300UL, 2 * kib}) {
        Pair pair(settings_for("shm"));
        Buffer from(Place::host, size);
        from.fill(0, size, 1);
        Memory& mine = pair.b.expose(pair.b_to_a, from, Access::local_read);
        std::list<Buffer> targets;
        const auto arrived = [&] {
            return std::ranges::count_if(targets,
                                         [&](const Buffer& to) { return !to.check(0, size, 1); });
        };
        for (int i = 0; i < 150; ++i) {
            Buffer& to = targets.emplace_back(Place::host, size);
            to.fill(0, size, 2);
            const auto before = arrived();
            pair.b.start(Direction::write, pair.b_to_a, mine,
                         pair.a.expose(pair.a_to_b, to, Access::all));
            ASSERT_EQ(arrived(), before) << "the sender made put " << i << " of " << size << " B";
            pair.a.transport.progress();
        }
        EXPECT_GT(arrived(), 100);
        ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
        EXPECT_EQ(arrived(), 150);
    }
}

TEST(Shm, AShortPutThatWasWithdrawnIsNotMadeAgainByItsOwner) {
    Pair pair(settings_for("shm"));
    Buffer from(Place::host, 8);
    Buffer to(Place::host, 8);
    from.fill(0, 8, 1);
    pair.b.start(Direction::write, pair.b_to_a,
                 pair.b.expose(pair.b_to_a, from, Access::local_read),
                 pair.a.expose(pair.a_to_b, to, Access::all));
    ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
    EXPECT_EQ(to.check(0, 8, 1), std::nullopt);
    to.fill(0, 8, 2);
    EXPECT_GT(pair.a.transport.progress(), 0) << "the offer is still in the ring";
    EXPECT_EQ(to.check(0, 8, 2), std::nullopt);
}

TEST(Shm, ABlockedReceiveMakesThePutThatIsAheadOfItsMessage) {
    World world(2, settings_for("shm"));
    World::Member& origin = world[0];
    World::Member& target = world[1];
    origin.send(1, 0, 8, 0);
    ASSERT_TRUE(world.finish(target.receive({0, 0}, 8)));
    Peer& to_target = origin.contexts[0]->destinations.find(1)->peer;
    Peer& to_origin = target.contexts[0]->sources.find(0)->peer;
    Buffer from(Place::host, 8);
    Buffer to(Place::host, 8);
    from.fill(0, 8, 1);
    origin.rank.start(Direction::write, to_target,
                      origin.rank.expose(to_target, from, Access::local_read),
                      target.rank.expose(to_origin, to, Access::all));
    origin.send(1, 0, 8, 2);
    EXPECT_TRUE(target.receive({0, 0}, 8, {.blocking = true}).holds(8, 2));
    EXPECT_EQ(to.check(0, 8, 1), std::nullopt);

    EXPECT_TRUE(world.run([&] { return origin.rank.unfinished == 0; }));
}

TEST(Shm, AnOfferThatIsShorterThanItSaysLosesItsSender) {
    constexpr std::uint64_t one_range_to_unpack = std::uint64_t{0x2'0001} << 32U;
    const std::array<std::uint64_t, 6> offer{4, one_range_to_unpack, 0, 0, 9, 0};  // with 8 bytes
    for (const std::size_t size : {7UL, 24UL, sizeof offer}) {
        Pair pair(settings_for("shm"));
        BtlFace(pair.b.transport).send_now(pair.b_to_a, tag::offer, size, [&](std::byte* room) {
            std::memcpy(room, offer.data(), size);
        });
        pair.a.transport.progress();
        EXPECT_TRUE(pair.a.failed_with("neighbour-lost")) << size;
    }
}

TEST(Shm, ShortGetsAreRightWhetherTheOwnerAnswersTooEarlyOrNever) {
    enum class Owner { answers, is_overtaken, away };
    for (const Owner owner : {Owner::answers, Owner::is_overtaken, Owner::away}) {
        Settings settings = settings_for("shm");
        settings.shm_ring_size = 4 * kib;
        Pair pair(settings);
        pair.connect();
        Buffer from(Place::host, 300);
        Buffer to(Place::host, 300);
        from.fill(0, 300, 1);
        pair.b.start(Direction::read, pair.b_to_a,
                     pair.b.expose(pair.b_to_a, to, Access::local_write),
                     pair.a.expose(pair.a_to_b, from, Access::all));
        if (owner != Owner::away) {
            pair.a.transport.progress();
        }
        for (int i = 0; owner == Owner::is_overtaken && i < 100;
             ++i) {  // more than a lap of the ring
            pair.b.send(pair.b_to_a, 50, i);
            pair.a.transport.progress();
        }
        if (owner == Owner::answers) {
            from.fill(0, 300, 2);
        }  // which the get has come before
        ASSERT_TRUE(run({&pair.b}, [&] { return pair.b.unfinished == 0; }));
        EXPECT_EQ(to.check(0, 300, 1), std::nullopt);
    }
}

}  // namespace
}  // namespace vrdma::test
