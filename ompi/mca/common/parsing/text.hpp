// Reading parameter values as people type them. Open MPI's own parser takes "abc" for 0.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdint>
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

/// A number and the unit after it, which `scale_of(unit)` turns into a factor, or into 0 if it is
/// unknown. Only a number with such a factor may have a fraction.
template <typename Scale>
std::optional<std::size_t> parse_quantity(std::string_view text, std::size_t min, std::size_t max,
                                          Scale scale_of) {
    const std::string word = tidy(text);
    const bool hex = word.starts_with("0x");
    const char* const end = word.data() + word.size();
    std::size_t number = 0;
    auto [rest, error] = std::from_chars(word.data() + (hex ? 2 : 0), end, number, hex ? 16 : 10);
    double fraction = 0;
    if (error == std::errc{} && !hex && rest != end && *rest == '.') {
        rest = std::from_chars(rest, end, fraction, std::chars_format::fixed).ptr;
    }
    const std::size_t scale = scale_of(tidy(std::string_view(rest, end)));
    if (error != std::errc{} || scale == 0 || number > max / scale ||
        (scale == 1 && fraction > 0)) {
        return std::nullopt;
    }
    const auto more = static_cast<std::size_t>(std::llround(fraction * static_cast<double>(scale)));
    number *= scale;
    return more <= max - number && number + more >= min ? std::optional(number + more)
                                                        : std::nullopt;
}

inline bool is_unlimited(std::string_view text) {
    const std::string word = tidy(text);
    return word == "unlimited" || word == "infinity";
}

/// A number from `min` to `max`, perhaps in units of k, M or G (powers of 1024). Where there is no
/// `max` but SIZE_MAX, it may be "unlimited".
inline std::optional<std::size_t> parse_size(std::string_view text, std::size_t min,
                                             std::size_t max) {
    if (max == SIZE_MAX && is_unlimited(text)) {
        return max;
    }
    return parse_quantity(text, min, max, [](std::string_view unit) -> std::size_t {
        if (unit.empty() || unit == "b") {
            return 1;
        }
        const std::size_t power = std::string_view("kmg").find(unit[0]);
        const std::string_view tail = unit.substr(1);
        return power != std::string_view::npos && (tail.empty() || tail == "b" || tail == "ib")
                   ? std::size_t{1024} << (10 * power)
                   : 0;
    });
}

/// Seconds from `min` to `max`, which may be given in minutes or hours, or as "unlimited".
inline std::optional<std::size_t> parse_seconds(std::string_view text, std::size_t min,
                                                std::size_t max) {
    if (is_unlimited(text)) {
        return max;
    }
    return parse_quantity(text, min, max, [](std::string_view unit) -> std::size_t {
        if (unit.empty() || unit == "s" || unit == "sec") {
            return 1;
        }
        if (unit == "m" || unit == "min") {
            return 60;
        }
        return unit == "h" ? 3600 : unit == "k" ? 1024 : 0;
    });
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
