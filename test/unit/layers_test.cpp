// No file includes one of a higher layer.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace vrdma::test {
namespace {

/// From the lowest up. A path is in the first layer that it names.
constexpr std::array<std::string_view, 19> layers{
    "cuda_reg/",  "core/",    "datatypes/",  "memory/",  "lanes/",    "devices/",   "rma/",
    "engine/",    "reports/", "openmpi/",    "patches/", "runtime/",  "btl/vrdma/", "matching/",
    "pml/vrdma/", "plans/",   "coll/vrdma/", "windows/", "osc/vrdma/"};

std::size_t layer_of(const std::string& path) {
    return std::ranges::find_if(
               layers,
               [&](std::string_view layer) { return path.find(layer) != std::string::npos; }) -
           layers.begin();
}

TEST(Layers, NoIncludeGoesUpward) {
    const auto top = std::filesystem::path(__FILE__).parent_path() / "../../ompi/mca";
    int includes = 0;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(top)) {
        const std::string file = entry.path().lexically_relative(top);
        std::ifstream source(file.ends_with("pp") ? entry.path() : "");
        for (std::string line; std::getline(source, line);) {
            if (line.starts_with("#include \"") && line.ends_with(".hpp\"") &&
                layer_of(line) < layers.size()) {
                EXPECT_LE(layer_of(line), layer_of(file)) << file << ": " << line;
                ++includes;
            }
        }
    }
    EXPECT_GT(includes, 500);
}

}  // namespace
}  // namespace vrdma::test
