// Which pairs of two ranks' ports can talk, and which of those carry connections.
#pragma once

#include <bit>

#include "lanes/verbs/ports/address.hpp"

namespace vrdma::verbs {

/// Indices into two addresses' ports.
struct PortPair {
    std::uint8_t mine;
    std::uint8_t theirs;
    bool operator==(const PortPair&) const = default;
};

class PairSet {
  public:
    struct Iterator {
        PortPair operator*() const noexcept {
            const unsigned bit = std::countr_zero(left);
            return {static_cast<std::uint8_t>(bit / max_rails),
                    static_cast<std::uint8_t>(bit % max_rails)};
        }
        void operator++() noexcept { left &= left - 1; }
        bool operator==(const Iterator&) const = default;
        unsigned left;
    };

    PairSet() = default;
    PairSet(PortPair pair) : bits_(1U << (pair.mine * max_rails + pair.theirs)) {}

    [[nodiscard]] bool empty() const noexcept { return bits_ == 0; }
    [[nodiscard]] bool has(PortPair pair) const noexcept { return !(*this & pair).empty(); }
    [[nodiscard]] Iterator begin() const noexcept { return {bits_}; }
    [[nodiscard]] static Iterator end() noexcept { return {0}; }

    PairSet operator|(PairSet other) const noexcept { return of(bits_ | other.bits_); }
    PairSet operator&(PairSet other) const noexcept { return of(bits_ & other.bits_); }
    PairSet operator-(PairSet other) const noexcept { return of(bits_ & ~other.bits_); }
    void operator|=(PairSet other) noexcept { bits_ |= other.bits_; }
    bool operator==(const PairSet&) const = default;

  private:
    static PairSet of(unsigned bits) noexcept {
        PairSet set;
        set.bits_ = bits;
        return set;
    }

    static_assert(max_rails * max_rails <= 16);
    std::uint16_t bits_ = 0;
};

bool share_a_subnet(const PortAddress& a, const PortAddress& b) noexcept;

/// Gigabits a second, of the slower end.
unsigned speed_between(const PortAddress& a, const PortAddress& b) noexcept;

/// The pairs that could talk, by their addresses, if their ports were up. A port is not paired
/// across a router if a partner on its own subnet is as fast.
PairSet possible_pairs(const Address& mine, const Address& theirs) noexcept;

/// Gives each port a partner, by those of the `allowed` pairs that are fastest and closest: those
/// of one link layer, with at least half of the top speed. Both ends choose alike, if they differ
/// in `i_am_first`.
PairSet choose_pairs(const Address& mine, const Address& theirs, PairSet allowed, bool i_am_first);

}  // namespace vrdma::verbs
