// Flat records, and their text in JSON.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace vrdma {

/// Stands for no limit, and is null in JSON.
inline constexpr std::int64_t unlimited = INT64_MAX;

/// A key is in lower case with underscores.
using Field = std::pair<std::string, std::variant<std::string, std::int64_t, bool>>;
using Record = std::vector<Field>;

struct Section {
    std::string key;
    std::vector<Record> records;
};

/// Makes one JSON object, which has a list for each section and then the fields.
std::string to_json(const std::vector<Section>& sections, const Record& fields);

template <typename Items, typename Show>
std::string join(const Items& items, const char* separator, Show show) {
    std::string text;
    for (const auto& item : items) {
        text += (text.empty() ? "" : separator) + show(item);
    }
    return text;
}

}  // namespace vrdma
