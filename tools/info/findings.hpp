// What vrdma-info has found, and its two ways of showing that.
#pragma once

#include "reports/json.hpp"

namespace vrdma::info {

/// A record's first field is its name. One whose key ends in _bytes is shown to people in units.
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
    std::string note{};   // a limit that is no fault; may be empty
};

std::string as_text(const Findings& findings);
std::string as_json(const Findings& findings);

std::string in_units(std::int64_t bytes);

}  // namespace vrdma::info
