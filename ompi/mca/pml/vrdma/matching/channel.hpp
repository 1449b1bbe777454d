// What the parts of the matching layer share: their way to the transport, with the trace.
#pragma once

#include "matching/device_copier.hpp"
#include "matching/endpoint.hpp"

namespace vrdma::matching {

/// A stretch of a payload.
struct Piece {
    const Payload& payload;
    std::size_t offset;
    std::size_t size;
};

/// All calls are made under the transport's lock.
class Channel {
  public:
    Channel(Transport& its_transport, Protocol& protocol)
        : transport(its_transport),
          settings(its_transport.services().settings),
          counters(its_transport.services().counters),
          copier(its_transport),
          protocol_(protocol) {}

    /// Writes `header` and then the piece, or its start, straight into the lane. Returns how many
    /// bytes of the piece went, or nothing if there is no room just now.
    std::optional<std::size_t> write(Peer& peer, Tag tag, Bytes header, Piece piece) const noexcept;
    /// Sends `header` and all of a payload, through a copy in the backlog if there is no room.
    void post(Peer& peer, Tag tag, Bytes header, const Payload& payload = {}) noexcept;

    void finish(Request& request, Outcome outcome) noexcept {
        request.outcome = outcome;
        if (request.payload.cuda() != nullptr) [[unlikely]] {
            copier.finish(request);
        } else {
            transport.complete(request);
        }
    }
    /// Ends a request whose peer has been lost.
    void fail(Request& request, Peer& peer) noexcept {
        transport.report_loss(peer);
        finish(request, Outcome::failed);
    }
    /// Unmatched messages hold so much more memory, or less.
    void count_unmatched(std::int64_t bytes) noexcept {
        counters.unmatched_bytes += bytes;
        counters.unmatched_peak = std::max(counters.unmatched_peak, counters.unmatched_bytes);
    }
    /// As Payload::write().
    void deliver(Request& receive, std::size_t offset, Bytes bytes) noexcept {
        if (receive.payload.cuda() != nullptr) [[unlikely]] {
            copier.write(receive, offset, bytes);
            wake();
        } else {
            receive.payload.write(offset, bytes);
        }
    }
    /// Registers the first `size` bytes of a request's buffer, for a transfer.
    Memory& register_buffer(Peer& peer, const Payload& payload, std::size_t size,
                            Access access) const noexcept;
    /// Asks for progress calls.
    void wake() noexcept { protocol_.busy = true; }

    /// `message` is the start of one that has `size` bytes in all.
    void trace(const Peer& peer, bool outward, Tag tag, Bytes message, std::size_t size) const;

    Transport& transport;
    const Settings& settings;
    Counters& counters;
    DeviceCopier copier;

  private:
    Protocol& protocol_;
};

}  // namespace vrdma::matching
