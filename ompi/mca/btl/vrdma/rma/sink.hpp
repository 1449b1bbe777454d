// The receiving end of the pipeline: brings chunks over the lane and copies them into place.
//
// An inbound bounce buffer is taken only for a chunk that is ready to be read, and is then held
// only across the wire and the local device. It never waits for a peer to call MPI, so the pool
// always drains, and with it every peer's outbound one.
#pragma once

#include <list>
#include <unordered_map>

#include "rma/cuda/ipc_cache.hpp"
#include "rma/staging.hpp"

namespace vrdma::rma {

class Sink {
  public:
    Sink(Staging& staging, IpcCache& ipc) : staging_(staging), ipc_(ipc) {}

    /// With `direct`, chunks are read from the peer's buffer itself; otherwise its owner stages
    /// them.
    void start(Transfer& transfer, bool direct) noexcept;

    /// These return false for a malformed message.
    bool on_chunk_ready(Peer& peer, Bytes message) noexcept;
    bool on_refusal(Peer& peer, const Refusal& refusal) noexcept;

    [[nodiscard]] bool idle() const noexcept { return flows_.empty(); }
    void list_peers(std::vector<Peer*>& peers) const;
    int progress() noexcept;

  private:
    /// Each byte of a fetch is unplanned, then awaited from the source or in a Chunk, then counted.
    struct Fetch {
        std::uint64_t number;
        Transfer* transfer;
        std::size_t chunk_size;
        bool direct;
        std::size_t planned = 0;
        std::size_t awaited = 0;
        std::size_t counted = 0;
        bool failed = false;
        bool takes_ipc = false;
    };
    struct Chunk {
        enum class Stage : std::uint8_t { waiting, on_wire, to_device, finished };

        Fetch* fetch;
        std::size_t offset;
        Copy wire;
        bool borrowed;  // it lies in a bounce buffer of the source's, for which a ChunkDone is due
        Stage stage = Stage::waiting;
        cuda_reg::Buffer* slot = nullptr;
        cuda_reg::GpuEvent* event = nullptr;
        std::shared_ptr<Import> import{};  // if the bounce buffer is on a device
    };
    struct Flow {
        std::unordered_map<std::uint64_t, Fetch> fetches;
        std::list<Fetch*> unplanned;
        std::list<Chunk> chunks;
        std::size_t slots = 0;  // at most `depth`
    };

    Fetch* find(Peer& peer, std::uint64_t number) noexcept;
    void plan(Peer& peer, Flow& flow) noexcept;
    void ask(Fetch& fetch, std::size_t offset, std::size_t size) noexcept;
    static void add_chunk(Flow& flow, Fetch& fetch, std::size_t offset, std::size_t size,
                          std::uint64_t address, const Handle& handle, bool borrowed);
    void step(Peer& peer, Flow& flow, Chunk& chunk) noexcept;
    void start_read(Peer& peer, Flow& flow, Chunk& chunk) noexcept;
    void start_device_read(Peer& peer, Flow& flow, Chunk& chunk) noexcept;
    void on_read_done(Peer& peer, Flow& flow, Chunk& chunk) noexcept;
    void copy_out(Peer& peer, Flow& flow, Chunk& chunk, const std::byte* from) noexcept;
    void return_bounce_buffer(Peer& peer, Chunk& chunk) noexcept;
    void finish(Peer& peer, Flow& flow, Chunk& chunk, Result result) noexcept;
    static void count(Flow& flow, Fetch& fetch, std::size_t size, Result result) noexcept;
    static void abandon(Flow& flow) noexcept;

    Staging& staging_;
    IpcCache& ipc_;
    std::uint64_t fetches_started_ = 0;
    std::unordered_map<Peer*, Flow> flows_;
};

}  // namespace vrdma::rma
