// Parameters, and what ranks check of each other's cards.
#include "cuda_reg/text.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

Settings with(std::string_view name, std::string_view text) {
    Settings settings = Settings::defaults();
    std::ranges::find(parameters(), name, &Parameter::name)->apply(settings, text);
    return settings;
}

TEST(Settings, SizesTakeUnitsInAnyCase) {
    for (const char* text :
         {"65536", "64k", "64K", " 64 KiB ", "64kB", "\"64k\"", "0x10000", "64k\r"}) {
        EXPECT_EQ(with("pipeline_chunk_size", text).chunk_size, 64 * kib) << text;
    }
    EXPECT_EQ(with("pipeline_chunk_size", "1M").chunk_size, mib);
}

TEST(Settings, NumbersThatOpenMpiWouldMisreadAreRefused) {
    for (const char* text : {"", "abc", "1.5M", "-1", "64kk", "64x", "1e6", "64,000", "k",
                             "18446744073709551616", "17179869185G"}) {
        EXPECT_EQ(cuda_reg::parse_size(text, 0, SIZE_MAX), std::nullopt) << text;
    }
}

TEST(Settings, ListsForgiveSpacesAndLetterCase) {
    const Settings lanes = with("lanes", " Self ,VERBS, ");
    EXPECT_TRUE(lanes.self_lane && !lanes.shm_lane && lanes.verbs_lane);
    const std::vector<PortName> ports = with("if_include", "MLX5_0, mlx5_1:2").if_include.names;
    ASSERT_EQ(ports.size(), 2U);
    EXPECT_EQ(ports[0].device, "mlx5_0");
    EXPECT_EQ(ports[0].port, 0U);
    EXPECT_EQ(ports[1].port, 2U);
}

TEST(Settings, ABadValueIsNamedWithItsParameterAndWhatIsAllowed) {
    const std::vector<std::pair<std::string, std::string>> bad{{"lanes", "shm,tcp"},
                                                               {"lanes", ""},
                                                               {"if_include", "mlx5_0:0"},
                                                               {"if_exclude", ":1"},
                                                               {"gid_index", "256"},
                                                               {"receive_buffers", "3"},
                                                               {"pipeline_chunk_size", "65M"},
                                                               {"pipeline_chunk_size", "4095"},
                                                               {"pipeline_depth", "0"},
                                                               {"peer_timeout", "0"},
                                                               {"shm_cma", "maybe"},
                                                               {"shm_ring_size", "5k"},
                                                               {"pkey", "0x8000"},
                                                               {"pkey", "0x10000"},
                                                               {"service_level", "16"},
                                                               {"traffic_class", "256"},
                                                               {"ack_timeout", "0"},
                                                               {"retry_count", "8"},
                                                               {"cuda_ipc", "2"},
                                                               {"cuda_ipc_handles", "4097"},
                                                               {"cuda_gdr", "auto"},
                                                               {"report", ""},
                                                               {"max_registered", "0"}};
    for (const auto& [name, text] : bad) {
        try {
            with(name, text);
            ADD_FAILURE() << name << " took " << text;
        } catch (const BadParameter& error) {
            EXPECT_EQ(error.notice().values.at(0), "btl_vrdma_" + name);
            EXPECT_EQ(error.notice().values.at(1), text);
            EXPECT_FALSE(error.notice().values.at(2).empty());
        }
    }
}

std::string complaint_about(Bytes card) {
    try {
        Rank(1, settings_for("shm")).transport.add_peer(2, card);
    } catch (const Error& error) {
        return error.what();
    }
    return "none";
}

TEST(Card, OfAnotherWireVersionIsRefusedAndOfAnotherMessageSizeIsNot) {
    const Rank other(2, settings_for("shm"));
    Card card = other.transport.lanes().card();
    EXPECT_EQ(complaint_about(encode(card)), "none");
    EXPECT_EQ(complaint_about(encode(card).first(2)), "wire-version");
    ++card.max_message;
    EXPECT_EQ(complaint_about(encode(card)), "none");
    ++card.version;
    EXPECT_EQ(complaint_about(encode(card)), "wire-version");
}

verbs::PortAddress roce(std::uint8_t subnet, std::uint8_t host) {
    return {
        {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 0, subnet, host}, 0, 0, 100, 0, 1, 120, 0};
}

verbs::PortAddress infiniband(std::uint8_t subnet, std::uint8_t host) {
    return {{0xfe, 0x80, 0, 0, 0, 0, 0, subnet, host}, 0, 1, 100, 0, 0, 64, 0};
}

void expect_routes(const verbs::Card& a, const verbs::Card& b,
                   const std::vector<verbs::Route>& expected) {
    EXPECT_EQ(routes_between(a, b, true), expected);
    std::vector<verbs::Route> mirrored = routes_between(b, a, false);
    for (verbs::Route& route : mirrored) {
        std::swap(route.mine, route.theirs);
    }
    EXPECT_EQ(mirrored, expected) << "at the other end";
}

TEST(Routes, PairPortsByLinkLayerAndSubnetNotByIndex) {
    expect_routes({0, 3, {roce(1, 1), roce(2, 1), infiniband(1, 1)}},
                  {0, 4, {infiniband(2, 2), roce(2, 2), infiniband(1, 2), roce(1, 2)}},
                  {{2, 2, false}, {1, 1, false}, {0, 3, false}});
}

TEST(Routes, LetPortsShareAPartnerWhereNumbersDifferAndKeepTheRestAsSpares) {
    expect_routes({0, 2, {roce(1, 1), roce(1, 2)}}, {0, 1, {roce(1, 3)}},
                  {{0, 0, false}, {1, 0, false}});
    expect_routes({0, 2, {roce(1, 1), roce(1, 2)}}, {0, 2, {roce(1, 3), roce(1, 4)}},
                  {{0, 0, false}, {1, 1, false}, {0, 1, true}, {1, 0, true}});
}

TEST(Routes, CrossARouterOnlyWhereNoSubnetIsShared) {
    expect_routes({0, 2, {roce(1, 1), roce(129, 1)}}, {0, 2, {roce(130, 2), roce(2, 2)}},
                  {{0, 1, false}, {1, 0, false}, {0, 0, true}, {1, 1, true}});
    expect_routes({0, 2, {roce(1, 1), roce(2, 1)}}, {0, 2, {roce(1, 2), roce(3, 2)}},
                  {{0, 0, false}, {1, 1, true}});
    expect_routes({0, 1, {infiniband(1, 1)}}, {0, 1, {infiniband(2, 2)}}, {});
}

TEST(Sizes, OfWhatEachPeerCostsStayPut) {
    EXPECT_LE(sizeof(verbs::Remote), 208U);
    EXPECT_LE(sizeof(verbs::Conversation), 3 * kib);
    EXPECT_EQ(sizeof(verbs::PacketHeader), 8U);
}

}  // namespace
}  // namespace vrdma::test
