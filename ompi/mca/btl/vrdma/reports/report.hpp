// A rank's report: which paths its data took and what it waits for, for people and as JSON.
#pragma once

#include "reports/observer.hpp"

namespace vrdma {

/// Their ranks in their jobs, as in "ranks 0-3 + 8". A long list is cut short.
std::string list_of_ranks(std::vector<PeerId> peers);

struct Report {
    struct PeerRow {
        PeerId id;
        const char* lane;
        std::string state;
        std::uint64_t bytes_to;
        std::uint64_t bytes_from;
        Millis waited;
    };

    /// Reads everything from the transport, except for the fields below, which the caller fills in.
    Report(Transport& transport, Observer& observer);

    std::string host;
    std::size_t job_ranks = 0;
    std::string pml;
    std::string call;      // the MPI function that the rank is in, if that is known
    std::string occasion;  // such as "at finalize"

    /// Rows that would hold only zeros are left out, and the end of a long list.
    [[nodiscard]] std::string text() const;
    /// docs/troubleshooting.md has the format.
    [[nodiscard]] std::string json() const;

    PeerId me;
    Counters counters;
    std::size_t pinned_bytes = 0;
    std::vector<Observer::Entry> pending;
    std::vector<PeerRow> peers;
    /// The peers for which each table of protocols holds.
    std::map<std::vector<std::string>, std::vector<PeerId>> protocols;
};

}  // namespace vrdma
