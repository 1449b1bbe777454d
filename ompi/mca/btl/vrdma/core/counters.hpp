// What the transport has done. runtime/variables.cpp shows these as MPI_T performance variables,
// and reports/report.cpp as a table.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "core/wire.hpp"

namespace vrdma {

/// How the data of a get, a put or a long message travels. Pushed data travels in messages.
enum class TransferPath : std::uint8_t { direct, staged, ipc, gdr, pushed };

struct Tally {
    std::uint64_t count = 0;
    std::uint64_t bytes = 0;

    void add(std::size_t size) noexcept {
        ++count;
        bytes += size;
    }
};

struct LaneCounters {
    Tally messages;
    std::array<Tally, 5> transfers;  // by TransferPath
    std::uint64_t one_sided = 0;

    Tally& operator[](TransferPath way) noexcept {
        return transfers[static_cast<std::size_t>(way)];
    }
};

/// Counts of the work requests that this rank posted on one port.
struct RailCounters {
    std::string port;  // empty if there is no such rail
    Tally sends;
    Tally rdma;
    std::uint64_t completions = 0;
};

struct CacheCounters {
    std::uint64_t lookups = 0;
    std::uint64_t misses = 0;

    [[nodiscard]] std::uint64_t hits() const noexcept {
        return lookups - std::min(lookups, misses);
    }
};

struct Counters {
    LaneCounters self, shm, verbs, tcp;
    std::array<RailCounters, max_rails> rails;
    CacheCounters host_cache, ipc_cache, gdr_cache;
    std::uint64_t ipc_handles = 0;
    std::uint64_t backlogged = 0;
    std::uint64_t unmatched_bytes = 0;
    std::uint64_t unmatched_peak = 0;
    std::uint64_t loans = 0;
    std::uint64_t background_steps = 0;
    std::uint64_t collectives = 0;
    std::uint64_t gpu_launches = 0;
    std::uint64_t bounce_bytes = 0;
    std::uint64_t bounce_peak = 0;
    std::uint64_t datagrams = 0;
    std::uint64_t connections = 0;
    std::uint64_t queue_pairs = 0;
    std::uint64_t idle_closes = 0;
    std::uint64_t failures = 0;
    std::uint64_t replays = 0;
    std::uint64_t duplicates = 0;
    std::uint64_t peers_without_lane = 0;
    std::uint64_t fallbacks = 0;
    std::map<std::string, std::uint64_t> fallback_reasons;

    /// Returns how often that reason has been counted.
    std::uint64_t count_fallback(const std::string& reason) {
        ++fallbacks;
        return ++fallback_reasons[reason];
    }
};

}  // namespace vrdma
