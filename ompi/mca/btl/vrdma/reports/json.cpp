#include "reports/json.hpp"

#include <array>
#include <cstdio>

namespace vrdma {
namespace {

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

std::string member(const Field& field) {
    const std::string key = quote(field.first) + ": ";
    if (const auto* number = std::get_if<std::int64_t>(&field.second)) {
        return key + (*number == unlimited ? "null" : std::to_string(*number));
    }
    if (const auto* on = std::get_if<bool>(&field.second)) {
        return key + (*on ? "true" : "false");
    }
    return key + quote(std::get<std::string>(field.second));
}

}  // namespace

std::string to_json(const std::vector<Section>& sections, const Record& fields) {
    std::string text = "{\n";
    for (const auto& [key, records] : sections) {
        const std::string objects = join(records, ",", [](const Record& record) {
            return "\n    {" + join(record, ", ", member) + '}';
        });
        text += "  " + quote(key) + ": [" + objects + (records.empty() ? "],\n" : "\n  ],\n");
    }
    return text + "  " + join(fields, ",\n  ", member) + "\n}\n";
}

}  // namespace vrdma
