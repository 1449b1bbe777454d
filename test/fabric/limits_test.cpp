// Little memory to pin, and very many peers.
#include <malloc.h>
#include <ucontext.h>

#include <csignal>
#include <list>

#include "doubles/verbs_spy.hpp"
#include "fabric/cluster.hpp"
#include "verbs/work.hpp"

namespace vrdma::test {
namespace {

using Limits = Cluster;

TEST_F(Limits, TheLeastThatAnErrorAsksForIsEnoughForAnyMessage) {
    settings.receive_buffers.reset();
    settings.max_registered = 1;
    const std::size_t need = verbs::Budget(settings, 2).need();
    settings.max_registered = need - 1;
    EXPECT_EQ(complaint_of([&] { start_two_rails(); }),
              "bad-parameter | btl_vrdma_max_registered | " + std::to_string(need - 1) +
                  " | auto, or at least " + std::to_string(need / kib) + " KiB for nic0:1, nic1:1");
    settings.max_registered = need;
    Pair& pair = start_two_rails();
    for (std::size_t i = 0; i < 200; ++i) {
        pair.a.send(pair.a_to_b, settings.max_message, i);
    }
    shares(8 * mib);
    EXPECT_EQ(pair.b.counters.verbs[Way::staged].bytes, 8 * mib);
    EXPECT_TRUE(pair.run([&] { return pair.b.inbox.size() == 200; }));
    EXPECT_EQ(pair.a.registry.pinned(), need);
}

TEST_F(Limits, AtTheCapOldRegistrationsMakeRoomForNewOnes) {
    settings.max_registered = 8 * mib;
    cuda_reg::Registry& registry = start({rail(0, 1)}, {rail(0, 2)}).a.registry;
    const Buffer buffer(Place::host, 16 * mib);
    std::list<cuda_reg::Pin> cache;
    registry.set_evictor([&] { return !cache.empty() && (cache.pop_front(), true); });
    for (std::size_t i = 0; i < 16; ++i) {
        cache.push_back(registry.pin(buffer.data() + i * mib, mib, Access::all));
        EXPECT_TRUE(cache.back());
        EXPECT_LE(registry.pinned(), 8 * mib);
    }
    EXPECT_FALSE(registry.pin(buffer.data(), 9 * mib, Access::all));
    EXPECT_GE(cache.size(), 4U) << "what can never fit evicts nothing";
}

TEST_F(Limits, AMessageOfOver4GibIsCutAndStriped) {
    start_two_rails();
    EXPECT_NEAR(shares(4100 * mib)[0], 0.5, 0.01);
}

/// Any number of peers behind one control port, which accept connections and take messages.
class Crowd final : Listener {
  public:
    explicit Crowd(const Settings& settings)
        : services_{0, settings, registry_, counters_, *this},
          rails_(services_, verbs::survey_ports(settings, "").usable, verbs::Budget(settings, 1)),
          port_(registry_, rails_[0]) {}

    [[nodiscard]] Card card_of(PeerId id) const {
        return {wire_version,
                static_cast<std::uint32_t>(services_.settings.max_message),
                0,
                {},
                {id, 1, {port_.address()}}};
    }
    void serve() {
        port_.receive([this](Bytes datagram) { answer(decode<verbs::Hello>(datagram).value()); });
        while (const ibv_wc* done = rails_[0].next_completion()) {
            if (verbs::work_kind(done->wr_id) == verbs::Work::receive) {
                rails_[0].receives->recycle(verbs::work_number(done->wr_id));
                ibv_send_wr acknowledgement{};
                acknowledgement.opcode = IBV_WR_SEND_WITH_IMM;
                acknowledgement.imm_data = 1;
                verbs::Connection& connection = *by_qp_.at(done->qp_num);
                arrived += connection.post(connection.messages, acknowledgement) ? 1 : 0;
            }
        }
    }

    std::size_t arrived = 0;

  private:
    void answer(const verbs::Hello& hello) {
        const auto [entry, added] = connections_.try_emplace(hello.secret, rails_[0], 0, 1);
        verbs::Connection& connection = entry->second;
        if (added) {
            connection.arm(hello.card.ports[0], hello.end);
            by_qp_[connection.messages->qp_num] = &connection;
        }
        const verbs::Hello reply{hello.card.secret,
                                 hello.secret,
                                 wire_version,
                                 0,
                                 1,
                                 0,
                                 0,
                                 {1},
                                 connection.end(),
                                 card_of(hello.secret).verbs};
        port_.send(hello.card.ports[0], encode(reply));
    }
    void receive(Peer&, Tag, Bytes) noexcept override {}
    bool is_writable(std::uint64_t /*address*/, std::size_t /*size*/) noexcept override {
        return false;
    }
    void lose(Peer&, Notice) noexcept override {}
    void fail(Notice) noexcept override {}
    void warn(const Notice&) noexcept override {}
    void log(const std::string&) noexcept override {}
    void fall_back(const std::string&) noexcept override {}
    void trace(const Peer&, const std::string&) noexcept override {}

    cuda_reg::Registry registry_;
    Counters counters_;
    Services services_;
    verbs::Rails rails_;
    verbs::DatagramPort port_;
    std::map<PeerId, verbs::Connection> connections_;
    std::map<std::uint32_t, verbs::Connection*> by_qp_;
};

std::size_t heap() {
    const struct mallinfo2 use = mallinfo2();
    return use.uordblks + use.hblkhd;
}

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

using Scale = Cluster;

// The heap holds the stand-in's objects and the crowd's too, so what it shows is an upper bound.
TEST_F(Scale, TenThousandPeersCostLittleEachAndNothingWhileIdle) {
    constexpr std::size_t count = 10'000;
    settings.ack_timeout = 20;
    Rank rank(1, settings);
    Crowd crowd(settings);
    std::vector<Peer*> peers(count);
    const std::size_t at_start = heap();
    for (std::size_t i = 0; i < count; ++i) {
        peers[i] = rank.transport.add_peer(i + 2, encode(crowd.card_of(i + 2)));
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
            return time > last_event + 50ms;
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
    EXPECT_LT(when_known - at_start, 256 * count);
    EXPECT_LT(heap() - at_start, 16 * kib * count);
    EXPECT_LE(rank.registry.pinned(), pinned + mib) << "only the smallest send buffers have grown";
    EXPECT_GT(with_one, 10U);
    EXPECT_EQ(with_all, with_one);
    EXPECT_TRUE(rank.failures.empty());
}

}  // namespace
}  // namespace vrdma::test
