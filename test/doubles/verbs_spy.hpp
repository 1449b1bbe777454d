// Sits between the transport and the real libibverbs, to count its requests and break its queue
// pairs.
#pragma once

#include <cstdint>
#include <random>

namespace vrdma::test {

struct VerbsCounts {
    std::uint64_t queue_pairs;  // RC ones that exist
    std::uint64_t sends;
    std::uint64_t inline_sends;
    std::uint64_t signalled_sends;
    std::uint64_t reads;
    std::uint64_t writes;
    std::uint64_t receive_posts;  // calls
    std::uint64_t receives_posted;
};

VerbsCounts verbs_counts();

/// Puts one RC queue pair that is ready to send into the error state, as a failed link does.
void break_a_queue_pair(std::mt19937_64& random);

/// Ports opened from now on report this as their largest message; 0 for their own.
void limit_messages_to(std::uint32_t size);

/// While this is set, no datagram leaves.
void drop_datagrams(bool dropping);

}  // namespace vrdma::test
