// Gets and puts: one direct copy where the lane can make it, and the chunk pipeline otherwise.
#pragma once

#include <unordered_map>

#include "device/sink.hpp"
#include "device/source.hpp"

namespace vrdma::device {

class Pipeline {
  public:
    Pipeline(const Services& services, MemoryTable& memories, Outbox& outbox);

    /// Never refuses. next_finished() yields the transfer when it is done or has failed.
    void start(Transfer& transfer) noexcept;
    Transfer* next_finished() noexcept { return landed_.empty() ? nullptr : sort_landed(); }

    /// Takes one of the messages of messages.hpp. False if it makes no sense.
    bool receive(Peer& from, Tag tag, Bytes message) noexcept;

    [[nodiscard]] bool idle() const noexcept {
        return source_.idle() && sink_.idle() && puts_.empty();
    }
    [[nodiscard]] bool busy_with(Peer& peer) const noexcept;
    /// Adds the peers that staged transfers are waiting for.
    void list_peers(std::vector<Peer*>& peers) const;
    /// Fails the puts that a lost peer will never answer.
    void abandon(Peer& peer) noexcept;
    int progress() noexcept;

  private:
    void stage(Transfer& transfer, bool direct) noexcept;
    Transfer* sort_landed() noexcept;
    bool on_pull(Peer& peer, const Pull& pull) noexcept;
    bool on_pulled(Peer& peer, const Pulled& pulled) noexcept;

    Staging staging_;
    Source source_;
    Sink sink_;
    Queue<Copy> landed_;
    std::uint64_t puts_started_ = 0;
    std::unordered_map<std::uint64_t, Transfer*> puts_;  // those that the target is pulling
    Recycler<Transfer> pulls_;
};

}  // namespace vrdma::device
