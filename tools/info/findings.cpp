#include "info/findings.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>

namespace vrdma::info {
namespace {

template <typename Items, typename Show>
std::string join(const Items& items, const char* separator, Show show) {
    std::string text;
    for (const auto& item : items) {
        text += (text.empty() ? "" : separator) + show(item);
    }
    return text;
}

std::string value_for_people(const Fact& fact) {
    if (const auto* number = std::get_if<std::uint64_t>(&fact.second)) {
        return fact.first.ends_with("_bytes") ? in_units(*number) : std::to_string(*number);
    }
    if (const auto* on = std::get_if<bool>(&fact.second)) {
        return *on ? "yes" : "no";
    }
    return std::get<std::string>(fact.second);
}

std::string line_for_people(const Fact& fact) {
    constexpr std::size_t width = 20;
    std::string label = fact.first.substr(0, fact.first.rfind("_bytes"));
    std::ranges::replace(label, '_', ' ');
    label.resize(std::max(width, label.size() + 1), ' ');
    return "    " + label + value_for_people(fact) + '\n';
}

std::string quote(const std::string& text) {
    std::string result = "\"";
    for (const char c : text) {
        std::array<char, 8> escape{c};
        if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
            std::snprintf(escape.data(), escape.size(), "\\u%04x", c);
        }
        result += escape.data();
    }
    return result + '"';
}

std::string member(const Fact& fact) {
    const std::string key = quote(fact.first) + ": ";
    if (const auto* number = std::get_if<std::uint64_t>(&fact.second)) {
        return key + (*number == unlimited ? "null" : std::to_string(*number));
    }
    if (const auto* on = std::get_if<bool>(&fact.second)) {
        return key + (*on ? "true" : "false");
    }
    return key + quote(std::get<std::string>(fact.second));
}

std::string list(const std::string& key, const std::vector<Record>& records) {
    const std::string objects = join(records, ",", [](const Record& record) {
        return "\n    {" + join(record, ", ", member) + '}';
    });
    return "  " + quote(key) + ": [" + objects + (records.empty() ? "],\n" : "\n  ],\n");
}

}  // namespace

std::string in_units(std::uint64_t bytes) {
    constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
    if (bytes == unlimited) {
        return "unlimited";
    }
    std::size_t unit = 0;
    for (; bytes >= 10'240 || (bytes != 0 && bytes % 1024 == 0); ++unit) {
        if (unit + 1 == units.size()) {
            break;
        }
        bytes = (bytes + 512) / 1024;
    }
    return std::to_string(bytes) + units.at(unit);
}

std::string as_text(const Findings& findings) {
    std::string text;
    for (const Section& section : findings.sections) {
        text +=
            section.title + '\n' + (section.records.empty() ? "  " + section.if_empty + '\n' : "");
        for (const Record& record : section.records) {
            text += "  " + value_for_people(record.front()) + '\n' +
                    join(std::span(record).subspan(1), "", line_for_people);
        }
        text += '\n';
    }
    for (const Problem& problem : findings.problems) {
        text += "Problem: " + problem.what + "\n    Fix: " + problem.fix + "\n\n";
    }
    text += findings.problems.empty() ? "No problem found.\n" : "";
    return findings.command.empty() ? text : text + "Run jobs with:\n" + findings.command + '\n';
}

std::string as_json(const Findings& findings) {
    std::string text = "{\n";
    for (const Section& section : findings.sections) {
        text += list(section.key, section.records);
    }
    std::vector<Record> problems;
    problems.reserve(findings.problems.size());
    for (const Problem& problem : findings.problems) {
        problems.push_back(
            {{"what", problem.what}, {"fix", problem.fix}, {"fatal", problem.fatal}});
    }
    return text + list("problems", problems) + "  " + member({"command", findings.command}) +
           "\n}\n";
}

}  // namespace vrdma::info
