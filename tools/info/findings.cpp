#include "info/findings.hpp"

#include <algorithm>
#include <array>
#include <span>

namespace vrdma::info {
namespace {

std::string value_for_people(const Field& field) {
    if (const auto* number = std::get_if<std::int64_t>(&field.second)) {
        return field.first.ends_with("_bytes") ? in_units(*number) : std::to_string(*number);
    }
    if (const auto* on = std::get_if<bool>(&field.second)) {
        return *on ? "yes" : "no";
    }
    return std::get<std::string>(field.second);
}

std::string line_for_people(const Field& field) {
    constexpr std::size_t width = 20;
    std::string label = field.first.substr(0, field.first.rfind("_bytes"));
    std::ranges::replace(label, '_', ' ');
    label.resize(std::max(width, label.size() + 1), ' ');
    return "    " + label + value_for_people(field) + '\n';
}

}  // namespace

std::string in_units(std::int64_t bytes) {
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
    if (!findings.note.empty()) {
        text += findings.note + '\n';
    } else if (findings.problems.empty()) {
        text += "No problem found.\n";
    }
    return findings.command.empty() ? text : text + "Run jobs with:\n" + findings.command + '\n';
}

std::string as_json(const Findings& findings) {
    std::vector<vrdma::Section> sections;
    sections.reserve(findings.sections.size() + 1);
    for (const Section& section : findings.sections) {
        sections.push_back({section.key, section.records});
    }
    std::vector<Record> problems;
    problems.reserve(findings.problems.size());
    for (const Problem& problem : findings.problems) {
        problems.push_back(
            {{"what", problem.what}, {"fix", problem.fix}, {"fatal", problem.fatal}});
    }
    sections.push_back({"problems", problems});
    return to_json(sections, {{"note", findings.note}, {"command", findings.command}});
}

}  // namespace vrdma::info
