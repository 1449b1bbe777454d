// Choosing ports and addresses with no flags, and the parameters for fabrics that need some.
#include "bench/cuda.hpp"
#include "fabric/sysfs.hpp"

namespace vrdma::test {
namespace {

using fabric::gid;
using fabric::infiniband;
using Ports = Cluster;

TEST_F(Ports, GetTheRoutableRoceV2GidWhateverHolesTheirTablesHave) {
    Nic first = rail(0, 1);
    first.gids = {gid(0, "fe80::1", IBV_GID_TYPE_ROCE_V1), gid(1, "fe80::1"),
                  gid(4, "10.0.0.1", IBV_GID_TYPE_ROCE_V1), gid(5, "2001:db8::1"),
                  gid(9, "10.0.0.1")};
    Nic second = rail(0, 2);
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
        nic.limits.max_srq_wr = 10;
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

TEST_F(Ports, PassOnServiceLevelTrafficClassTimeoutAndRetries) {
    settings.service_level = 3;
    settings.traffic_class = 106;
    settings.ack_timeout = 20;
    settings.retry_count = 2;
    start({rail(0, 1)}, {rail(0, 2)}).connect();
    const ibv_qp_attr used = fabric::traffic(of_a[0]).last_connection;
    EXPECT_EQ(
        std::tuple(used.ah_attr.sl, used.ah_attr.grh.traffic_class, used.timeout, used.retry_cnt),
        std::tuple(3, 106, 20, 2));
}

TEST_F(Ports, OnTwoInfinibandFabricsWithOnePrefixFindEachOtherThoughCabledCrosswise) {
    start({infiniband("ib0", 0, 1), infiniband("ib1", 1, 3)},
          {infiniband("ib0", 1, 4), infiniband("ib1", 0, 2)});
    const std::vector<double> parts = shares(mib);
    EXPECT_NEAR(parts[0] + parts[1], 1, 0.01);
}

TEST_F(Ports, OfAPeerThatCannotBeReachedGiveTheReason) {
    fabric::add_node({rail(0, 1)});
    Rank rank(1, settings);
    fabric::add_node({infiniband("ib", 0, 2)});
    fabric::add_node({});
    const Rank same_node(2, settings);
    const Card other_kind = Rank(3, settings).transport.lanes().card();
    settings.shm_lane = true;
    const Card no_device = Rank(4, settings).transport.lanes().card();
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

}  // namespace
}  // namespace vrdma::test
