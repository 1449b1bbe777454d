#include "lanes/verbs/data_path/admission.hpp"

#include <algorithm>
#include <utility>

#include "lanes/verbs/data_path/endpoint.hpp"

namespace vrdma::verbs {
namespace {

// A rank with more equally busy peers than this connects to none of them.
constexpr std::size_t most_frequent_peers = 32;
// A connection takes about a millisecond to make, and saves about a microsecond for each unit. A
// small job makes few in all, and so need not wait for each to pay.
constexpr std::uint32_t units_that_pay = 1024;
constexpr std::uint32_t units_in_a_small_job = 16;
// A place may be taken from a peer that has had none of the rank's last so many units. On a full
// node those take about a second, so the connections that are closed and made cost under 1%.
constexpr std::uint64_t long_idleness = 1U << 17U;
// Older traffic counts for half after each such amount.
constexpr std::uint64_t half_life = 8 * long_idleness;

}  // namespace

std::size_t Admission::places() const noexcept {
    // A rank may ask for three quarters of its queue pairs. Unless it has very few, two stay free,
    // for its own atomic operations and for one that replaces another.
    const auto usable = [](std::size_t limit) { return limit - limit / 4 - (limit >= 8 ? 2 : 0); };
    std::size_t fewest = most_places_;
    std::size_t routes = 1;
    for (const Rail* rail : rails_) {
        fewest = std::min(fewest, usable(rail->caps.max_connections) / (1 + rail->members));
        routes += rail->members;
    }
    return std::min(fewest, usable(max_connections_) / routes);
}

bool Admission::is_small_job() const noexcept {
    return settings_.remote_ranks() <= std::min(places(), most_frequent_peers);
}

std::uint64_t Admission::volume_of(const Usage& usage) const noexcept {
    return usage.volume >>
           std::min<std::uint64_t>(traffic_ / half_life - usage.last_use / half_life, 63);
}

void Admission::add(Usage& usage, std::uint64_t units) noexcept {
    traffic_ += units;
    usage.volume = volume_of(usage) + units;
    usage.last_use = traffic_;
}

Admission::Verdict Admission::count(Usage& usage, std::size_t size) noexcept {
    const std::uint64_t units = Usage::units_of(size);
    add(usage, units);
    usage.all_at_start = usage.in_round == 0 ? all_ : usage.all_at_start;
    usage.in_round += units;
    all_ += units;
    if (usage.in_round < units_in_a_small_job ||
        (usage.in_round < units_that_pay && !is_small_job())) {
        return Verdict::none;
    }
    const std::uint64_t round = std::exchange(usage.in_round, 0);
    return all_ - usage.all_at_start <= round * std::min(places(), most_frequent_peers)
               ? Verdict::earned
               : Verdict::not_earned;
}

bool Admission::admit(Endpoint& endpoint) noexcept {
    if (endpoint.usage.has_place) {
        return true;
    }
    if (holders_.size() >= places()) {
        const auto claim = [this](const Endpoint* holder) {
            const Usage& usage = holder->usage;
            return traffic_ - usage.last_use < long_idleness ? UINT64_MAX : volume_of(usage);
        };
        const auto weakest = std::ranges::min_element(holders_, {}, claim);
        if (weakest == holders_.end() || claim(*weakest) >= volume_of(endpoint.usage) / 2 ||
            !(*weakest)->give_way()) {
            return false;
        }
    }
    holders_.push_back(&endpoint);
    return endpoint.usage.has_place = true;
}

void Admission::release(Endpoint& endpoint) noexcept {
    if (std::exchange(endpoint.usage.has_place, false)) {
        std::erase(holders_, &endpoint);
    }
}

}  // namespace vrdma::verbs
