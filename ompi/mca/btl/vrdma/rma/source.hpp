// The owner's end of the pipeline: copies chunks into outbound bounce buffers and lends them out.
#pragma once

#include <list>
#include <unordered_map>

#include "core/clock.hpp"
#include "rma/cuda/device_slots.hpp"

namespace vrdma::rma {

class Source {
  public:
    explicit Source(Staging& staging) : staging_(staging) {}

    /// These return false for a malformed message.
    bool on_request(Peer& peer, const ChunkRequest& request) noexcept;
    bool on_chunk_done(Peer& peer, const ChunkDone& credit) noexcept;

    [[nodiscard]] bool idle() const noexcept { return flows_.empty(); }
    void list_peers(std::vector<Peer*>& peers) const;
    int progress() noexcept;

  private:
    struct Loan {
        // One of these two, until it is over.
        cuda_reg::Buffer* slot;
        DeviceSlots* device_slots;
        cuda_reg::GpuEvent* filling;  // null once the sink has been told
        ChunkReady ready;
    };
    /// All that one peer has asked for. It holds at most `depth` buffers, so a peer that stops
    /// calling MPI leaves the rest of the pool to others.
    struct Flow {
        std::list<ChunkRequest> requests;  // each shrinks from the front as its chunks are started
        std::list<Loan> loans;
        Millis last_lent = now();
    };

    int advance(Peer& peer, Flow& flow) noexcept;
    bool stage_chunk(Peer& peer, Flow& flow, ChunkRequest& request, const Memory& memory) noexcept;
    /// For when peers that are outside MPI hold the whole pool: sends a chunk within a message.
    bool send_chunk_inline(Peer& peer, const Flow& flow, ChunkRequest& request,
                           const Memory& memory) noexcept;
    /// Null if that memory is not to go through them just now.
    DeviceSlots* device_slots_for(const ChunkRequest& request, const Memory& memory) noexcept;
    void end(Loan& loan) noexcept;
    void announce(Peer& peer, Loan& loan, Result filled) noexcept;

    Staging& staging_;
    std::unordered_map<Peer*, Flow> flows_;
    std::unordered_map<cuda_reg::GpuContext*, DeviceSlots> device_slots_;
};

}  // namespace vrdma::rma
