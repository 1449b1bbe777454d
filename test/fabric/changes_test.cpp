// Ports that come up late, or whose address or partition changes, and devices that come back.
#include "fabric/cluster.hpp"

namespace vrdma::test {
namespace {

using fabric::gid;
using fabric::infiniband;

class Changes : public Cluster {
  protected:
    void expect_traffic(Pair& pair) {
        pair.connect();
        EXPECT_NEAR(shares(256 * kib)[0], 1, 0.01);
        EXPECT_TRUE(pair.a.failures.empty() && pair.b.failures.empty());
    }
};

TEST_F(Changes, APortThatComesUpAfterTheStartIsUsed) {
    Nic late = rail(1, 1);
    late.port.state = IBV_PORT_DOWN;
    Pair& pair = start({rail(0, 1), late}, {rail(0, 2), rail(1, 2)});
    pair.connect();
    EXPECT_NEAR(shares(mib)[0], 1, 0.01);
    EXPECT_TRUE(fabric::traffic(of_a[1]).registrations.empty());
    fabric::set_link(of_a[1], Link::up);
    ASSERT_TRUE(comes_to_carry(1, 0.5));
    fabric::set_link(of_a[0], Link::down);
    pair.connect();
    pair.a.can_pin = false;
    EXPECT_NEAR(shares(mib)[1], 1, 0.01) << "the bounce buffers have its keys too";
}

TEST_F(Changes, ADeviceThatComesBackIsUsed) {
    Pair& pair = start_two_rails();
    Buffer from(Place::host, mib);
    Buffer to(Place::host, mib);
    from.fill(0, mib, 1);
    Memory& from_before = pair.a.expose(pair.a_to_b, to, Access::local_write);
    fabric::set_link(of_a[0], Link::removed);
    ASSERT_TRUE(comes_to_carry(1, 1));
    fabric::set_link(of_a[0], Link::up);
    ASSERT_TRUE(comes_to_carry(0, 0.5));
    pair.a.start(Direction::read, pair.a_to_b, from_before,
                 pair.b.expose(pair.b_to_a, from, Access::remote_read));
    ASSERT_TRUE(pair.settle());
    EXPECT_EQ(to.check(0, mib, 1), std::nullopt);
    pair.connect();
}

TEST_F(Changes, TheOnlyAddressMayBeRemovedAndAddedAtAnotherIndexOrBeReplaced) {
    Nic nic = roce_rail(0, 1);
    nic.gids = {gid(0, "fe80::1"), gid(1, "10.0.0.1")};
    Pair& pair = start({nic}, {roce_rail(0, 2)});
    expect_traffic(pair);
    fabric::set_gids(of_a[0], {gid(0, "fe80::1")});
    pair.b.send(pair.b_to_a, 1, 0);
    ASSERT_TRUE(idle_for(200ms));
    fabric::set_gids(of_a[0], {gid(0, "fe80::1"), gid(1, "10.9.9.9"), gid(2, "10.0.0.1")});
    ASSERT_TRUE(pair.run([&] { return !pair.a.inbox.empty(); }));
    expect_traffic(pair);
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.ah_attr.grh.sgid_index, 2);
    fabric::set_gids(of_a[0], {gid(0, "fe80::1"), gid(3, "10.0.0.7")});
    expect_traffic(pair);
}

TEST_F(Changes, ANewLidOrPartitionTableIsFollowed) {
    std::array nics{infiniband("ib", 0, 1), infiniband("ib", 0, 2)};
    nics[0].pkeys = nics[1].pkeys = {0x7fff, 0x8012, 0};
    Pair& pair = start({nics[0]}, {nics[1]});
    expect_traffic(pair);
    fabric::set_lid(of_a[0], 7);
    expect_traffic(pair);
    EXPECT_EQ(fabric::traffic(of_b[0]).last_connection.ah_attr.dlid, 7);
    fabric::set_pkeys(of_a[0], {0x7fff, 0, 0x8012});
    expect_traffic(pair);
    EXPECT_EQ(fabric::traffic(of_a[0]).last_connection.pkey_index, 2);
}

}  // namespace
}  // namespace vrdma::test
