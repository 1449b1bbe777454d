// Gets, puts and atomic operations: directly where the lane or the GPU can, and otherwise with the
// help of the peer, as a stream of chunks or a remote request. A long message is a get.
#pragma once

#include <unordered_map>

#include "core/clock.hpp"
#include "rma/cuda/direct_transfers.hpp"
#include "rma/cuda/grants.hpp"
#include "rma/executor.hpp"
#include "rma/sink.hpp"
#include "rma/source.hpp"

namespace vrdma::rma {

class Pipeline {
  public:
    /// `loopback` is this process on the verbs lane, if there is one.
    Pipeline(const Services& services, MemoryTable& memories, Outbox& outbox, Copier& copier,
             Peer* loopback);

    /// As DirectTransfers::prepare().
    void prepare(Memory& memory, bool for_node, bool for_verbs) noexcept {
        direct_.prepare(memory, for_node, for_verbs ? &loopback_->lane : nullptr);
    }

    /// Accepts any transfer. next_finished() returns it once it is done or has failed.
    void start(Transfer& transfer) noexcept;
    /// As start(), but no byte moves before the next progress call.
    void start_later(Transfer& transfer) noexcept { unstarted_.push(transfer); }
    /// As start(), for a get whose data the peer is to send as a stream. If both buffers are the
    /// host's, the chunks come in messages.
    void ask_for(Transfer& transfer) noexcept;

    /// The peer has been told of this memory and will soon ask for it, so its first chunks may be
    /// staged now.
    void anticipate(Peer& peer, const Memory& memory) noexcept;

    [[nodiscard]] bool has_completed() const noexcept { return !completed_.empty(); }
    Transfer* next_finished() noexcept { return completed_.empty() ? nullptr : route_completed(); }

    /// Takes one of the messages of messages.hpp. Returns false for a malformed one.
    bool receive(Peer& from, Tag tag, Bytes message) noexcept;

    [[nodiscard]] bool idle() const noexcept {
        return source_.idle() && sink_.idle() && executor_.idle() && grants_.idle() &&
               direct_.idle() && remote_requests_.empty() && unstarted_.empty();
    }
    /// Adds the peers that staged transfers are waiting for.
    void list_peers(std::vector<Peer*>& peers) const;
    /// Lets go of device memory that has been freed. CUDA tells nobody, so call it now and then.
    void sweep() noexcept;
    /// Fails the transfers that wait for a lost peer.
    void abandon(Peer& peer) noexcept;
    int progress() noexcept;

  private:
    /// A peer's remote request that we are running.
    struct ServedRequest : Transfer {
        std::uint64_t old_word = 0;
    };

    void begin(Transfer& transfer, TransferPath way) noexcept;
    void stage(Transfer& transfer, bool in_place) noexcept;
    Transfer* route_completed() noexcept;
    void count(const Transfer& transfer) const noexcept;
    /// If the range is outside the registration, sends an error reply and returns null.
    ServedRequest* accept(Peer& peer, std::uint64_t request_id, Memory* memory) noexcept;
    bool on_pull(Peer& peer, const Pull& pull) noexcept;
    bool on_execute(Peer& peer, const Execute& execute) noexcept;
    bool on_answer(Peer& peer, const Answer& answer) noexcept;

    Staging staging_;
    Source source_;
    Executor executor_;
    Grants grants_;
    DirectTransfers direct_;
    Sink sink_;
    Ticker sweep_ticker_{Millis(100)};
    Peer* loopback_;
    Queue<Copy> unstarted_;
    Queue<Copy> completed_;
    std::uint64_t remote_requests_made_ = 0;
    std::unordered_map<std::uint64_t, Transfer*> remote_requests_;  // ours, that peers are running
    Recycler<ServedRequest> served_;
};

}  // namespace vrdma::rma
