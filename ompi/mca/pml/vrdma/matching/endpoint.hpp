// The matching layer's state for one peer. It is made when the first message goes either way.
#pragma once

#include <map>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "core/clock.hpp"
#include "matching/path_chooser.hpp"
#include "matching/queues.hpp"

namespace vrdma::matching {

/// A send that waits for its Fin.
struct Outgoing {
    std::uint64_t id = 0;
    Request* request = nullptr;
    Endpoint* endpoint = nullptr;
    Memory* memory = nullptr;  // unless its data has gone
};

/// A sender's unmatched messages whose data waits for credit, and what Credits has seen of it.
struct Deferred {
    List<Announcement> short_ones;
    List<Announcement> longer_ones;
    bool is_listed = false;
    bool stalled = false;  // the sender has said that it is blocked in one of them
    /// The endpoint's `owed` when it was last looked at. If that has not changed, no message has
    /// been matched since.
    std::optional<std::int64_t> owed;
    Millis unmatched_since{};
    unsigned watches = 0;

    [[nodiscard]] bool empty() const noexcept { return short_ones.empty() && longer_ones.empty(); }
    /// Short ones come first. Null if there is none.
    [[nodiscard]] Announcement* next(bool short_only) const noexcept {
        return short_only || !short_ones.empty() ? short_ones.front() : longer_ones.front();
    }
};

struct Endpoint {
    Endpoint(Peer& its_peer, std::int64_t its_credit, std::size_t its_no_request_limit)
        : peer(its_peer), credit(its_credit), no_request_limit(its_no_request_limit) {}

    Peer& peer;

    // This rank's state as the sender to the peer.
    std::int64_t credit;           // data may go with its envelope while this is above 0
    std::size_t no_request_limit;  // a send below this size may go with no request
    bool short_only = false;       // as the last CreditReturn said
    List<Request> pending_sends;   // sends that wait for room or for their data, in order
    Millis pending_since{};        // when the first of them came to the front
    /// The thread and the CUDA context whose kernels the last pending send waits for. The context
    /// is null for host memory.
    std::pair<std::thread::id, cuda_reg::GpuContext*> last_stream;
    bool is_hurried = false;    // one of them need not wait for the kernels of those before it
    std::size_t outgoing = 0;   // how many sends to it have an Outgoing
    bool said_stalled = false;  // since it last answered a deferred send
    bool sending = false;       // it is on the Sender's list
    bool in_burst = false;      // a long message has gone to it since the last progress
    /// A chooser for each bit width of the size, and each Task::name(). The program's own sends
    /// have an empty name.
    std::map<std::pair<std::string_view, std::size_t>, PathChooser> choosers;

    // This rank's state as the receiver from the peer.
    std::int64_t owed = 0;           // credit to return; below 0 after a loan
    std::size_t named_receives = 0;  // posted ones that name it
    bool probed = false;  // a probe for it has found nothing since the peers were last listed
    Deferred deferred;
    std::unordered_map<std::uint32_t, GlobalName> aliases;
};

inline Endpoint& endpoint_of(const Peer& peer) noexcept {
    assert(peer.endpoint != nullptr);
    return *static_cast<Endpoint*>(peer.endpoint);
}

}  // namespace vrdma::matching
