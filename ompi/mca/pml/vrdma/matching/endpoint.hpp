// The matching layer's state for one peer. It is made when the first message goes either way.
#pragma once

#include <cassert>
#include <thread>
#include <unordered_map>

#include "core/clock.hpp"
#include "matching/path_chooser.hpp"
#include "matching/protocols.hpp"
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
    unsigned ticks = 0;

    [[nodiscard]] bool empty() const noexcept { return short_ones.empty() && longer_ones.empty(); }
    /// Short ones come first. Null if there is none.
    [[nodiscard]] Announcement* next(bool short_only) const noexcept {
        return short_only || !short_ones.empty() ? short_ones.front() : longer_ones.front();
    }
};

/// A message of which pieces are still to come. Its sender writes all of them in one go.
struct Assembly {
    Request* receive = nullptr;  // that it has matched, if any
    /// This takes the pieces, unless the receive can. With neither, they are dropped.
    Message* message = nullptr;
    Message::Owner owner;  // of that, once it has left its queue
    std::size_t size = 0;
    std::size_t left = 0;
    std::int64_t credit = 0;  // that the receive is to give back
    /// If a probe has made the Message while all of it was still in the port, the size of its head.
    std::size_t head = 0;
};

struct Endpoint {
    Endpoint(Peer& its_peer, const Services& services, std::int64_t its_credit)
        : peer(its_peer),
          is_self(its_peer.id == services.me),
          credit(is_self ? INT64_MAX : its_credit),
          protocols(its_peer, services) {}

    Peer& peer;
    /// A rank needs no flow control toward itself, and could not give itself more credit while it
    /// sends.
    const bool is_self;

    // This rank's state as the sender to the peer.
    std::int64_t credit;  // data may go with its envelope while this is above 0

    bool short_only = false;      // as the last CreditReturn said
    List<Request> pending_sends;  // sends that wait for room or for their data, in order
    Millis pending_since{};       // when the first of them came to the front
    /// The thread, CUDA context and stream whose kernels the last pending send waits for. The
    /// context is null for host memory.
    std::tuple<std::thread::id, cuda_reg::GpuContext*, cuda_reg::StreamName> last_stream;
    bool is_hurried = false;    // one of them need not wait for the kernels of those before it
    std::size_t outgoing = 0;   // how many sends to it have an Outgoing
    bool said_stalled = false;  // since it last answered a deferred send
    bool sending = false;       // it is on the Sender's list
    /// So many bursts of long sends count as exchanges, as one of the peer's has lately crossed
    /// one.
    unsigned exchanges_expected = 0;
    Protocols protocols;

    // This rank's state as the receiver from the peer.
    std::int64_t owed = 0;           // credit to return; below 0 after a loan
    std::size_t named_receives = 0;  // posted ones that name it
    bool probed = false;  // a probe for it has found nothing since the peers were last listed
    bool has_probed_message = false;  // its port may hold one that a probe has found
    Deferred deferred;
    Assembly assembly;
    std::unordered_map<std::uint32_t, GlobalName> aliases;
    std::pair<std::uint32_t, Context*> last_alias{};  // and what it stands for

    PathChooser chooser;  // for its sends; it comes last, as short messages never use it
};

inline Endpoint& endpoint_of(const Peer& peer) noexcept {
    assert(peer.endpoint != nullptr);
    return *static_cast<Endpoint*>(peer.endpoint);
}

}  // namespace vrdma::matching
