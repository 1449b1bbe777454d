// Reading parameter values as people type them. Open MPI's own parser takes "abc" for 0.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>

namespace parsing {

/// Without the blanks around it or the quotes that a parameter file leaves on.
inline std::string_view unquote(std::string_view text) {
    const auto trim = [&text] {
        constexpr std::string_view blanks = " \t\r\n";
        text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
        text = text.substr(0, text.find_last_not_of(blanks) + 1);
    };
    trim();
    if (text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'')) {
        text = text.substr(1, text.size() - 2);
        trim();
    }
    return text;
}

/// The same, in lower case.
inline std::string tidy(std::string_view text) {
    std::string result(unquote(text));
    for (char& c : result) {
        c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
    return result;
}

/// A whole number from `min` to `max`, perhaps in units of k, M or G (powers of 1024).
inline std::optional<std::size_t> parse_size(std::string_view text, std::size_t min,
                                             std::size_t max) {
    const std::string word = tidy(text);
    const bool hex = word.starts_with("0x");
    const char* const end = word.data() + word.size();
    std::size_t number = 0;
    const auto [rest, error] =
        std::from_chars(word.data() + (hex ? 2 : 0), end, number, hex ? 16 : 10);
    if (error != std::errc{}) {
        return std::nullopt;
    }
    const std::string unit = tidy(std::string_view(rest, end));
    std::size_t scale = 1;
    if (!unit.empty() && unit != "b") {
        const std::size_t power = std::string_view("kmg").find(unit[0]);
        const std::string_view tail = std::string_view(unit).substr(1);
        if (power == std::string_view::npos || !(tail.empty() || tail == "b" || tail == "ib")) {
            return std::nullopt;
        }
        scale = std::size_t{1024} << (10 * power);
    }
    if (number > max / scale || number * scale < min) {
        return std::nullopt;
    }
    return number * scale;
}

inline constexpr const char* switch_values = "1 or 0 (also true/false, yes/no, on/off)";

inline std::optional<bool> parse_switch(std::string_view text) {
    const std::string word = tidy(text);
    if (word == "1" || word == "true" || word == "yes" || word == "on" || word == "enabled") {
        return true;
    }
    if (word == "0" || word == "false" || word == "no" || word == "off" || word == "disabled") {
        return false;
    }
    return std::nullopt;
}

}  // namespace parsing
