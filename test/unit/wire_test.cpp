// Ranks of different releases must notice that they cannot talk.
#include <filesystem>
#include <fstream>
#include <regex>

#include "unit/rank.hpp"

namespace vrdma::test {
namespace {

/// The definition of a type or a namespace in a source file, without comments and spaces.
std::string definition(const std::string& file, const std::string& name) {
    std::ifstream source(std::filesystem::path(__FILE__).parent_path() / "../../ompi/mca" / file);
    const std::regex opening("(struct|class|enum|namespace) (.* )?" + name + "( :.*)? \\{.*");
    const std::regex filler("//.*|\\s");
    std::string text;
    for (std::string line; std::getline(source, line);) {
        if (text.empty() && !std::regex_match(line, opening)) {
            continue;
        }
        text += std::regex_replace(line, filler, "");
        if (std::ranges::count(text, '{') == std::ranges::count(text, '}')) {
            break;
        }
    }
    EXPECT_FALSE(text.empty()) << file << " has no " << name;
    return text;
}

TEST(Wire, ItsVersionChangesWithItsStructures) {
    const std::vector<std::pair<std::string, std::vector<std::string>>> shared{
        {"btl/vrdma/lanes/ring.hpp", {"RingControl", "RingLayout"}},
        {"btl/vrdma/core/wire.hpp", {"tag", "Atomic", "Handle"}},
        {"btl/vrdma/rma/messages.hpp", {"vrdma::rma"}},
        {"btl/vrdma/engine/address.hpp", {"Address"}},
        {"pml/vrdma/matching/messages.hpp", {"vrdma::matching"}},
        {"osc/vrdma/windows/messages.hpp", {"vrdma::windows"}},
        {"osc/vrdma/windows/lock_state.hpp", {"LockState"}},
        {"btl/vrdma/lanes/tcp/tcp_lane.hpp", {"Kind", "Header", "Read"}},
        {"btl/vrdma/lanes/shm/cma.hpp", {"Range"}},
        {"btl/vrdma/lanes/shm/cross_copy.cpp", {"Word", "Task", "Offer"}},
        {"btl/vrdma/lanes/shm/segment.hpp", {"Address", "RingClaim", "Rings", "Header"}},
        {"btl/vrdma/lanes/verbs/ports/address.hpp", {"PortAddress", "Address"}},
        {"btl/vrdma/lanes/verbs/connections/connection.hpp", {"ConnectionEnd"}},
        {"btl/vrdma/lanes/verbs/connections/control.hpp", {"ControlMessage"}},
        {"btl/vrdma/lanes/verbs/ports/pairing.hpp", {"PortPair"}},
        {"btl/vrdma/lanes/verbs/connections/route_state.hpp", {"RouteKey"}},
        {"btl/vrdma/lanes/verbs/data_path/bundle.hpp", {"BundleRecord"}},
        {"btl/vrdma/lanes/verbs/data_path/datagram.hpp",
         {"DatagramHeader", "DatagramPart", "Receipt"}},
        {"btl/vrdma/lanes/verbs/data_path/message_queue.hpp", {"PacketHeader"}},
        {"common/cuda_reg/cuda_reg.hpp", {"Access"}},
        {"common/cuda_reg/gpu.hpp", {"Allocation", "IpcHandle"}}};
    std::uint64_t sum = 0;
    for (const auto& [file, names] : shared) {
        for (const std::string& name : names) {
            for (const char letter : definition(file, name)) {
                sum = sum * 131 + static_cast<unsigned char>(letter);
            }
        }
    }
    // One for each version from 2 on. If the last is wrong, raise wire_version and add another.
    const std::vector<std::uint64_t> sums{
        6342062131770874409U,  8652835429150748401U,  1245618265998974863U,  13557912106889883364U,
        2523650912181180608U,  7227179298632109301U,  7227179298632109301U,  8316840606373454403U,
        17284919247486491884U, 17908513462879051375U, 15012439931272973682U, 9385449520696633587U,
        9514692040814406336U,  13688748303194531421U, 16542484623003720488U, 3140747594202531587U};
    ASSERT_EQ(sums.size() + 1, wire_version);
    EXPECT_EQ(sum, sums.back());
}

}  // namespace
}  // namespace vrdma::test
