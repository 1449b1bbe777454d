// What vrdma-info has found, and its two ways of showing that.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace vrdma::info {

/// A key is in lower case with underscores. One that ends in _bytes is shown to people in units.
using Fact = std::pair<std::string, std::variant<std::string, std::uint64_t, bool>>;
/// Its first fact is its name.
using Record = std::vector<Fact>;

struct Section {
    std::string key;
    std::string title;
    std::vector<Record> records;
    std::string if_empty{};
};

struct Problem {
    std::string what;
    std::string fix;
    bool fatal = false;  // vrdma cannot be used at all
};

struct Findings {
    std::vector<Section> sections;
    std::vector<Problem> problems;
    std::string command;  // to run a job with; may be empty
};

std::string as_text(const Findings& findings);
std::string as_json(const Findings& findings);

/// Stands for no limit.
inline constexpr std::uint64_t unlimited = UINT64_MAX;
std::string in_units(std::uint64_t bytes);

}  // namespace vrdma::info
