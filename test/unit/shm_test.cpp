// What is particular to shared memory.
#include <sys/shm.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "doubles/forbid_cma.hpp"
#include "unit/rank.hpp"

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
            card = rank.transport.lanes().card();
            _exit(write(ends[1], &card, sizeof card) > 0 ? pause() : 1);
        }
        EXPECT_EQ(read(ends[0], &card, sizeof card), sizeof card);
        close(ends[0]);
        close(ends[1]);
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child() {
        kill(pid_, SIGKILL);
        waitpid(pid_, nullptr, 0);
    }

    Card card{};

  private:
    pid_t pid_;
};

TEST(Segment, IsPrivateToTheUserAndGoneAfterAKill) {
    std::optional<Child> child(std::in_place);
    const int segment = child->card.shm.segment;
    shmid_ds status{};
    ASSERT_EQ(shmctl(segment, IPC_STAT, &status), 0);
    EXPECT_EQ(status.shm_perm.mode & 0777U, 0600U);
    child.reset();
    EXPECT_NE(shmctl(segment, IPC_STAT, &status), 0);
}

TEST(Shm, AKilledPeerGivesAnErrorWhetherOrNotWeHadWrittenToIt) {
    for (const bool written : {false, true}) {
        std::optional<Child> child(std::in_place);
        Rank rank(1, settings_for("shm"));
        Peer& peer = *rank.transport.add_peer(2, encode(child->card));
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

TEST(Shm, AServerOutlastsMoreClientsThanItHasRingsAndKeepsNoneOfTheirMemory) {
    Rank server(1, settings_for("shm"));
    server.on_receive = [&](Peer& from, Bytes message) {
        EXPECT_TRUE(is_message(message, 5000, job_of(from.id)));
        server.send(from, 1, 0);
    };
    std::vector<int> segments;
    for (PeerId job = 1; job <= 300; ++job) {
        Rank client(job << 32U, settings_for("shm"));
        segments.push_back(client.transport.lanes().card().shm.segment);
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
    EXPECT_EQ(pair.b.counters.shm[Way::direct].bytes, from.size());
    EXPECT_EQ(pair.b.counters.shm[Way::staged].bytes, from.size());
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

}  // namespace
}  // namespace vrdma::test
