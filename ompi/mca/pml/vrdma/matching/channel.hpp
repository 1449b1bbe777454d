// What the parts of the matching layer share: their way to the transport, with the trace.
#pragma once

#include "engine/faces.hpp"
#include "matching/endpoint.hpp"

namespace vrdma::matching {

/// All calls are made under the transport's lock.
class Channel {
  public:
    Channel(ProtocolFace its_transport, Protocol& its_protocol)
        : transport(its_transport),
          settings(its_transport.services().settings),
          counters(its_transport.services().counters),
          protocol(its_protocol) {}

    /// Writes `header` and a host payload straight into the lane. False if there is no room just
    /// now.
    bool write(Peer& peer, Tag tag, Bytes header, const Payload& payload = {},
               Haste haste = Haste::at_once) const noexcept {
        const bool has_gone = Outbox::write(peer, tag, header, payload, haste);
        if (has_gone && settings.trace) [[unlikely]] {
            trace(peer, true, tag, header, header.size() + payload.size);
        }
        return has_gone;
    }
    /// Sends a header and a payload. If the lane has no room, a copy of them is queued.
    void post(Peer& peer, Tag tag, Bytes header, const Payload& payload = {}) const noexcept;

    /// Call this on the thread that made the MPI call.
    void follow_kernels(Request& request) const noexcept {
        if (request.follows_kernels()) [[unlikely]] {
            transport.copier().follow_kernels(request.payload);
        }
    }
    [[gnu::always_inline]] void finish(Request& request, Outcome outcome) noexcept {
        request.outcome = outcome;
        if (request.payload.device != nullptr) [[unlikely]] {
            transport.copier().forget_kernels(request.payload);
            request.readback.reset();
        }
        request.is_over = true;
        if (request.task != nullptr) {
            request.task->ended.push(request);
            resume(*request.task);
        } else if (request.notify != nullptr) {
            transport.complete(request);
        }
    }
    void resume(Task& task) noexcept {
        if (!task.is_linked()) {
            ready_tasks.push(task);
            wake();
        }
    }
    /// Ends a request whose peer has been lost.
    void fail(Request& request, Peer& peer) noexcept {
        transport.report_loss(peer);
        finish(request, Outcome::failed);
    }
    /// Adds `bytes`, which may be negative, to the memory that unmatched messages hold.
    void count_unmatched(std::int64_t bytes) noexcept {
        counters.unmatched_bytes += bytes;
        counters.unmatched_peak = std::max(counters.unmatched_peak, counters.unmatched_bytes);
    }
    /// Asks for progress calls.
    void wake() noexcept { protocol.busy = true; }

    /// `message` is the start of one that has `size` bytes in all.
    void trace(const Peer& peer, bool outward, Tag tag, Bytes message, std::size_t size) const;

    const ProtocolFace transport;
    const Settings& settings;
    Counters& counters;
    Protocol& protocol;
    List<Task> ready_tasks;
};

}  // namespace vrdma::matching
