// Choosing ports and addresses with no flags, and the parameters for fabrics that need some.
#include <list>
#include <set>

#include "bench/cuda.hpp"
#include "fabric/sysfs.hpp"

namespace vrdma::test {
namespace {

using fabric::gid;
using fabric::infiniband;
using Ports = Cluster;

TEST_F(Ports, GetTheRoutableRoceV2GidWhateverHolesTheirTablesHave) {
    Nic first = roce_rail(0, 1);
    first.gids = {gid(0, "fe80::1", IBV_GID_TYPE_ROCE_V1), gid(1, "fe80::1"),
                  gid(4, "10.0.0.1", IBV_GID_TYPE_ROCE_V1), gid(5, "2001:db8::1"),
                  gid(9, "10.0.0.1")};
    Nic second = roce_rail(0, 2);
    second.gids = {gid(2, "169.254.0.2"), gid(3, "10.0.0.2")};
    start({first}, {second}).connect();
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.ah_attr.grh.sgid_index, 9);
    EXPECT_EQ(fabric::traffic(of_b[0]).last_connection.ah_attr.grh.sgid_index, 3);
}

TEST_F(Ports, WorkOnASiteWithOnlyIpv6) {
    for (const std::string prefix : {"2001:db8::", "fe80::"}) {
        start({fabric::roce("nic", 0, prefix + '1')}, {fabric::roce("nic", 0, prefix + '2')});
        EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    }
}

TEST_F(Ports, ThatAreDownAreSkippedWithTheirReason) {
    Nic down = rail(0, 1);
    down.port.state = IBV_PORT_DOWN;
    start({down, rail(1, 1)}, {rail(0, 2), rail(1, 2)});
    EXPECT_NEAR(shares(mib)[1], 1, 0.01);
    EXPECT_EQ(complaint_of([&] { start({down}, {down}); }),
              "bad-parameter | btl_vrdma_lanes | verbs | a list that has shm, because no port is "
              "usable; nic0:1 is not active (down)");
}

TEST_F(Ports, UseTheSmallerMtuAndSmallerMessageOfTheTwoEnds) {
    Nic small = rail(0, 2);
    small.port.active_mtu = IBV_MTU_256;
    small.port.max_msg_sz = 100'000;
    start({rail(0, 1)}, {small});
    EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.path_mtu, IBV_MTU_256);
}

TEST_F(Ports, OfAnUnknownKindWithTinyQueuesCarryEverything) {
    std::array nics{rail(0, 1), rail(0, 2)};
    for (Nic& nic : nics) {
        nic.port.active_speed = 0;
        nic.port.active_width = 128;
        nic.port.max_msg_sz = 4096;
        nic.limits.max_qp_wr = 8;
        nic.limits.max_srq = nic.limits.max_srq_wr = 10;
        nic.limits.max_cqe = 64;
        nic.limits.max_qp_rd_atom = nic.limits.max_qp_init_rd_atom = 1;
        nic.limits.atomic_cap = IBV_ATOMIC_NONE;
    }
    settings.max_message = 4000;
    Pair& pair = start({nics[0]}, {nics[1]});
    for (std::size_t i = 0; i < 500; ++i) {
        pair.a.send(pair.a_to_b, 100, i);
    }
    Buffer word(Place::host, 8);
    const Operation& addition =
        pair.b.start(Atomic{1, 1, 0}, pair.b_to_a, pair.a.expose(pair.a_to_b, word, Access::all));
    EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    ASSERT_TRUE(pair.run([&] { return pair.b.inbox.size() == 500; }));
    EXPECT_EQ(addition.result, Result::done);
    EXPECT_EQ(pair.a.warnings.at(0).values, (std::vector<std::string>{"nic0:1", "10"}));
}

TEST_F(Ports, JoinTheInfinibandPartitionOfThatKeyWhereverTheirTablesHaveIt) {
    std::array nics{infiniband("ib", 0, 1), infiniband("ib", 0, 2)};
    nics[0].pkeys = {0x7fff, 0x0012, 0x8012};  // a limited member cannot talk to another
    nics[1].pkeys = {0x7fff, 0, 0x8011, 0x0012};
    settings.pkey = 0x12;
    start({nics[0]}, {nics[1]});
    EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.ah_attr.dlid, 2);
    settings.pkey = 0x8013;
    EXPECT_EQ(complaint_of([&] { start({nics[1]}, {nics[0]}); }),
              "bad-parameter | btl_vrdma_pkey | 0x8013 | auto, or the key of a usable port, but "
              "ib:1 is in other partitions (0x7fff, 0x8011, 0x12)");
}

TEST_F(Ports, JoinByThemselvesAPartitionOfWhichTheyAreFullMembers) {
    std::array nics{infiniband("ib", 0, 1), infiniband("ib", 0, 2)};
    nics[0].pkeys = {0x7fff, 0x8013, 0x8012};
    nics[1].pkeys = {0x7fff, 0x8012, 0x0011, 0x8014};
    start({nics[0]}, {nics[1]}).connect();
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.pkey_index, 2);
    EXPECT_EQ(fabric::traffic(of_b[0]).last_connection.pkey_index, 1);
}

TEST_F(Ports, SendAGlobalRouteHeaderToAndFromAVirtualFunction) {
    Nic function = infiniband("ib", 0, 2);
    function.port.flags = IBV_QPF_GRH_REQUIRED;
    start({infiniband("ib", 0, 1)}, {function}).connect();
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.ah_attr.is_global, 1);
}

TEST_F(Ports, ThatAreFastAndRoutedCarryEverythingBesideASlowLinkLocalOne) {
    std::array slow{fabric::roce("eth", 0, "169.254.0.1"), fabric::roce("eth", 0, "169.254.0.2")};
    slow[0].port.active_speed = slow[1].port.active_speed = 1;  // 10 Gb/s
    start({slow[0], fabric::roce("nic", 1, "10.1.0.1")},
          {slow[1], fabric::roce("nic", 1, "10.2.0.1")})
        .connect();
    EXPECT_NEAR(shares(mib)[1], 1, 0.01);
    EXPECT_EQ(fabric::traffic(of_a[0]).bytes + fabric::traffic(of_b[0]).bytes, 0U);
}

TEST_F(Ports, ThatCannotReachEachOtherAreTriedWithTheFirstPeerAlone) {
    // By their addresses all are on one subnet, but they are cabled crosswise.
    const auto node = [](int number, int first_network) {
        const std::string host = std::to_string(number);
        return fabric::add_node({fabric::roce("nic0", first_network, "10.0.0.1" + host),
                                 fabric::roce("nic1", 1 - first_network, "10.0.0.2" + host)});
    };
    const std::vector<fabric::Device*> mine = node(0, 0);
    Rank rank(1, settings);
    std::list<Rank> peers;
    const auto failed_lookups = [&] {
        return fabric::traffic(mine[0]).failed_lookups + fabric::traffic(mine[1]).failed_lookups;
    };
    std::uint64_t with_first = 0;
    for (int number = 1; number < 9; ++number) {
        fabric::stay_on(node(number, 1));
        Rank& peer = peers.emplace_back(1 + number, settings);
        rank.send(rank.meet(peer), 8, 0);
        ASSERT_TRUE(run({&rank, &peer}, [&] { return !peer.inbox.empty(); }));
        with_first = number == 1 ? failed_lookups() : with_first;
    }
    EXPECT_GT(with_first, 0U);
    EXPECT_LE(failed_lookups(), with_first + 2) << "but for one test of whether they are repaired";
    EXPECT_LE(fabric::traffic(mine[0]).queue_pairs_made + fabric::traffic(mine[1]).queue_pairs_made,
              8U + 5);
}

TEST_F(Ports, PassOnServiceLevelTrafficClassTimeoutAndRetries) {
    settings.service_level = 3;
    settings.traffic_class = 106;
    settings.ack_timeout = 20;
    settings.retry_count = 2;
    start({rail(0, 1)}, {rail(0, 2)}).connect();
    const ibv_qp_attr used = fabric::traffic(of_a[0]).last_connection;
    EXPECT_EQ(
        std::tuple(used.ah_attr.sl, used.ah_attr.grh.traffic_class, used.timeout, used.retry_cnt),
        std::tuple(3, is_infiniband() ? 0 : 106, 20, 2));
}

TEST_F(Ports, OnTwoInfinibandFabricsWithOnePrefixFindEachOtherThoughCabledCrosswise) {
    start({infiniband("ib0", 0, 1), infiniband("ib1", 1, 3)},
          {infiniband("ib0", 1, 4), infiniband("ib1", 0, 2)});
    const std::vector<double> parts = shares(mib);
    EXPECT_NEAR(parts[0], 0.5, 0.01);
    EXPECT_NEAR(parts[1], 0.5, 0.01);
}

TEST_F(Ports, OfAPeerThatCannotBeReachedGiveTheReason) {
    fabric::add_node({roce_rail(0, 1)});
    Rank rank(1, settings);
    fabric::add_node({infiniband("ib", 0, 2)});
    fabric::add_node({});
    const Rank same_node(2, settings);
    const Address other_kind = Rank(3, settings).transport.lanes().address();
    settings.shm_lane = true;
    const Address no_device = Rank(4, settings).transport.lanes().address();
    EXPECT_EQ(rank.transport.add_peer(3, encode(other_kind)), nullptr);
    EXPECT_TRUE(rank.transport.lanes()
                    .why_not(encode(other_kind))
                    .starts_with("its ports and ours differ"));
    EXPECT_EQ(rank.transport.add_peer(4, encode(no_device)), nullptr);
    EXPECT_EQ(rank.transport.lanes().why_not(encode(no_device)), "it has no RDMA port in use");
}

class Topology : public Sysfs {
  protected:
    /// Which of b's devices a's messages now arrive on.
    std::size_t rail_of_messages(Pair& pair) {
        const std::uint64_t before = fabric::traffic(of_b[1]).bytes;
        pair.connect();
        return fabric::traffic(of_b[1]).bytes > before ? 1 : 0;
    }
};

TEST_F(Topology, MessagesTakeThePortNearTheProcess) {
    Pair& pair = start({placed(0, "pci1/root", false), placed(1, "pci2/root", true)},
                       {rail(0, 2), rail(1, 2)});
    pair.connect();
    ASSERT_TRUE(idle_for(300ms));
    EXPECT_EQ(rail_of_messages(pair), 1U);
}

TEST_F(Topology, MessagesMoveToThePortNearAGpuThatIsChosenLater) {
    bench::cuda::select_gpu(0);
    Pair& pair = start({placed(0, "pci0/root1", true), placed(1, "pci0/root0/switch", true)},
                       {rail(0, 2), rail(1, 2)});
    pair.connect();
    ASSERT_TRUE(idle_for(300ms));
    EXPECT_EQ(rail_of_messages(pair), 0U);
    bench::cuda::select_gpu(1);
    EXPECT_TRUE(pair.run([&] { return idle_for(50ms) && rail_of_messages(pair) == 1; }));
}

TEST_F(Topology, OfMorePortsThanCanBeUsedTheNearOnesAre) {
    std::vector<Nic> nics(6);
    for (int number = 0; number < 6; ++number) {
        nics[number] = placed(number, "pci" + std::to_string(number), number != 1 && number != 2);
    }
    start(nics, {rail(0, 2), rail(1, 2), rail(2, 2), rail(5, 2)});
    const std::vector<double> parts = shares(mib);
    EXPECT_NEAR(parts[0], 0.5, 0.1);
    EXPECT_NEAR(parts[5], 0.5, 0.1);
}

TEST_F(Topology, TheRanksOfANodeUseAllEightPortsEachItsNearestAndAnyTwoRanksShareANetwork) {
    std::vector<Nic> far_node(8);
    for (int number = 0; number < 8; ++number) {
        far_node[number] = rail(number, 2);
    }
    fabric::stay_on(fabric::add_node(far_node));
    std::list<Rank> others;
    for (settings.local_rank = 0; settings.local_rank < 8; ++settings.local_rank) {
        others.emplace_back(100 + settings.local_rank, settings);
    }
    std::set<std::string> used;
    for (settings.local_rank = 0; settings.local_rank < 8; ++settings.local_rank) {
        const std::size_t socket = settings.local_rank / 4;
        std::vector<Nic> nics(8);
        for (int number = 0; number < 8; ++number) {
            nics[number] = placed(number, "pci" + std::to_string(number), number / 4UL == socket,
                                  10 + settings.local_rank);
        }
        fabric::stay_on(fabric::add_node(nics));
        Rank rank(1 + settings.local_rank, settings);
        std::size_t near = 0;
        for (const RailCounters& rail : rank.counters.rails) {
            used.insert(rail.port);
            near += (rail.port.at(3) - '0') / 4UL == socket ? 1 : 0;
        }
        EXPECT_GE(near, 3U);
        for (Rank& other : others) {
            rank.send(rank.meet(other), 8, 0);
            ASSERT_TRUE(
                run({&rank, &other}, [&] { return other.inbox.size() > settings.local_rank; }));
        }
    }
    EXPECT_EQ(used.size(), 8U);
}

TEST_F(Topology, RdmaOverABondedPortSpreadsOverItsMembers) {
    Nic bond = placed(0, "pci0/root", true);
    bond.members = 2;
    const fs::path bonding = bond.sysfs + "/device/net/eth0/master/bonding";
    fs::create_directories(bonding);
    std::ofstream(bonding / "mode") << "802.3ad 4\n";
    std::ofstream(bonding / "slaves") << "eth0 eth1\n";
    const Nic address = roce_rail(0, 1);
    bond.port = address.port;
    bond.gids = address.gids;
    start({bond}, {roce_rail(0, 2)});
    shares(mib);
    const auto by_member = fabric::traffic(of_a[0]).bytes_by_member;
    EXPECT_EQ(std::pair(by_member[0], by_member[1]), std::pair(mib / 2, mib / 2));
}

}  // namespace
}  // namespace vrdma::test
