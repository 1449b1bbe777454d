// Which peers get connections. Datagrams can carry anything, so a connection is only an
// optimisation, and a rank hands out no more places than it has queue pairs for.
//
// In a small job every peer has room, and gets its place as soon as it could use one. In a large
// job a pair of ranks must earn theirs: each must have seen enough traffic with the other to pay
// for a connection, and a good share of all of its own. So neither an all-to-all nor the root of a
// gather connects. A place changes hands only when its holder is idle and has been far less busy.
//
// Age is measured in the rank's own traffic, and not in seconds. Otherwise all holders would seem
// idle after the program has computed for a while, and yield to whichever peer happens to be first.
#pragma once

#include <vector>

#include "lanes/verbs/ports/budget.hpp"
#include "lanes/verbs/ports/rails.hpp"

namespace vrdma::verbs {

class Endpoint;

/// What is known of the traffic with one peer. A message counts as one unit, and each 4 KiB as
/// another.
struct Usage {
    static std::uint64_t units_of(std::size_t size) noexcept { return 1 + size / 4096; }

    bool has_place = false;
    std::uint32_t in_round = 0;      // units, in datagrams
    std::uint64_t all_at_start = 0;  // those of all peers, when this round began
    std::uint64_t volume = 0;        // of recent traffic, at the last use
    std::uint64_t last_use = 0;      // the rank's traffic until then
};

class Admission {
  public:
    enum class Verdict : std::uint8_t { none, earned, not_earned };

    Admission(const Settings& settings, const Rails& rails, const Budget& budget)
        : settings_(settings),
          rails_(rails),
          max_connections_(budget.max_connections()),
          most_places_(budget.connected_peers()) {}

    [[nodiscard]] bool is_small_job() const noexcept;
    /// Counts traffic of any kind.
    void add(Usage& usage, std::uint64_t units) noexcept;
    /// Counts a message that has gone or come in datagrams. Each round of those ends in a verdict.
    Verdict count(Usage& usage, std::size_t size) noexcept;
    [[nodiscard]] bool has_counted() const noexcept { return all_ > 0; }
    /// Gives the endpoint a place, if it has none and one can be had. Returns whether it has one.
    bool admit(Endpoint& endpoint) noexcept;
    void release(Endpoint& endpoint) noexcept;

  private:
    [[nodiscard]] std::size_t places() const noexcept;
    [[nodiscard]] std::uint64_t volume_of(const Usage& usage) const noexcept;

    const Settings& settings_;
    const Rails& rails_;
    const std::size_t max_connections_;
    const std::size_t most_places_;
    std::vector<Endpoint*> holders_;
    std::uint64_t all_ = 0;      // units, in datagrams
    std::uint64_t traffic_ = 0;  // units, on connections too
};

}  // namespace vrdma::verbs
