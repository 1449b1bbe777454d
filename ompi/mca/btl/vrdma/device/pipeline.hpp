// Gets, puts and atomic operations: directly where the lane or the GPU can, and otherwise with the
// help of the peer, through the chunk pipeline or as an errand.
#pragma once

#include <unordered_map>

#include "core/clock.hpp"
#include "device/executor.hpp"
#include "device/grants.hpp"
#include "device/shortcuts.hpp"
#include "device/sink.hpp"
#include "device/source.hpp"

namespace vrdma::device {

class Pipeline {
  public:
    /// `loopback` is this process on the verbs lane, if there is one.
    Pipeline(const Services& services, MemoryTable& memories, Outbox& outbox, Peer* loopback);

    /// As Shortcuts::prepare().
    void prepare(Memory& memory, bool for_node, bool for_verbs) noexcept {
        shortcuts_.prepare(memory, for_node, for_verbs ? &loopback_->lane : nullptr);
    }

    /// Never refuses. next_finished() yields the transfer when it is done or has failed.
    void start(Transfer& transfer) noexcept;
    [[nodiscard]] bool has_landed() const noexcept { return !landed_.empty(); }
    Transfer* next_finished() noexcept { return landed_.empty() ? nullptr : sort_landed(); }

    /// Takes one of the messages of messages.hpp. False if it makes no sense.
    bool receive(Peer& from, Tag tag, Bytes message) noexcept;

    [[nodiscard]] bool idle() const noexcept {
        return source_.idle() && sink_.idle() && executor_.idle() && grants_.idle() &&
               shortcuts_.idle() && errands_.empty();
    }
    /// Adds the peers that staged transfers are waiting for.
    void list_peers(std::vector<Peer*>& peers) const;
    /// Fails the errands that a lost peer will never answer.
    void abandon(Peer& peer) noexcept;
    int progress() noexcept;

  private:
    /// A peer's errand that we are running.
    struct Favour : Transfer {
        std::uint64_t old_word = 0;
    };

    void stage(Transfer& transfer, bool direct) noexcept;
    Transfer* sort_landed() noexcept;
    void count(const Transfer& transfer) const noexcept;
    /// Null, and answered, if the peer has no right to the range.
    Favour* accept(Peer& peer, std::uint64_t errand, Memory* memory) noexcept;
    bool on_pull(Peer& peer, const Pull& pull) noexcept;
    bool on_execute(Peer& peer, const Execute& execute) noexcept;
    bool on_answer(Peer& peer, const Answer& answer) noexcept;

    Staging staging_;
    Source source_;
    Executor executor_;
    Grants grants_;
    Shortcuts shortcuts_;
    Sink sink_;
    Ticker sweep_ticker_{Millis(100)};
    Peer* loopback_;
    Queue<Copy> landed_;
    std::uint64_t errands_given_ = 0;
    std::unordered_map<std::uint64_t, Transfer*> errands_;  // ours, that peers are running
    Recycler<Favour> favours_;
};

}  // namespace vrdma::device
