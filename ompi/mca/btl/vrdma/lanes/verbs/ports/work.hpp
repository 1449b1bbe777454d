// Work request ids. A failed completion does not say what kind of request it was, so the id does.
#pragma once

#include <cstdint>

namespace vrdma::verbs {

enum class Work : std::uint8_t { receive, send, rdma };

constexpr std::uint64_t work_id(Work kind, std::uint64_t number) {
    return number << 2U | static_cast<std::uint64_t>(kind);
}
constexpr Work work_kind(std::uint64_t id) {
    return static_cast<Work>(id & 3U);
}
constexpr std::uint64_t work_number(std::uint64_t id) {
    return id >> 2U;
}

}  // namespace vrdma::verbs
