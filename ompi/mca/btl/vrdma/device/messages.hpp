// The messages of a staged transfer. The rank that wants the data is the sink; its owner is the
// source. A staged put is an errand for the target, to get the data; an atomic operation can be one
// too.
#pragma once

#include "core/wire.hpp"

namespace vrdma::device {

/// Sink to source: stage this range, in pieces of at most `piece` bytes.
struct Request {
    std::uint64_t fetch;   // the sink's number for the transfer
    std::uint64_t offset;  // of the range in that transfer
    std::uint64_t memory;
    std::uint64_t address;
    std::uint64_t size;
    std::uint64_t piece;
};

/// Source to sink: a piece is in this bounce buffer, which is yours until you send a Credit.
struct Ready {
    std::uint64_t fetch;
    std::uint64_t offset;
    std::uint64_t size;
    std::uint64_t slot;
    Handle handle;
};

/// Sink to source.
struct Credit {
    std::uint64_t slot;
};

/// Source to sink: so many of the bytes that you asked for will never come.
struct Refusal {
    std::uint64_t fetch;
    std::uint64_t size;
};

/// Origin of a put to its target.
struct Pull {
    std::uint64_t errand;  // the origin's number for it, never 0
    std::uint64_t target_memory;
    std::uint64_t target_address;
    std::uint64_t origin_address;
    std::uint64_t size;
    Handle origin;
};

/// Origin of an atomic operation to the owner of its word.
struct Execute {
    std::uint64_t errand;
    std::uint64_t memory;
    std::uint64_t address;
    Atomic atomic;
};

/// Back to the origin of either.
struct Answer {
    std::uint64_t errand;
    std::uint64_t succeeded;
    std::uint64_t old_word;
};

}  // namespace vrdma::device
