// A rank as the origin of accesses. A put or a get of long rows is a transfer of the pipeline's for
// each, which needs nothing of the target where a lane can reach its memory. All else goes as
// messages, in order, each of which holds whole elements and says where they go.
//
// Few messages ask for a reply, so accumulates stream. The bytes that no reply has answered are
// bounded, and with them what a slow target must keep.
#pragma once

#include "ompi/mca/osc/vrdma/windows/state.hpp"

namespace vrdma::windows {

/// The caller of each function holds the lock.
class Origin {
  public:
    Origin(Transport& transport, Protocol& protocol) : transport_(transport), protocol_(protocol) {}

    /// With its first group at the defaults.
    Operation& make_operation() noexcept;
    /// Takes back one that has not been started.
    void discard(Operation& operation) noexcept;

    /// Whether one message would hold all of it, and no transfer would be better.
    static bool is_one_message(const Operation& operation, const Peer& peer) noexcept;
    /// Its address is set. `handle` covers its range, or else is null.
    void start(Partner& to, Operation& operation, const Handle* handle) noexcept;
    /// Sees to it that what has been started is complete at the target once it has ended here.
    void ask_for_receipt(Partner& to) noexcept;
    /// Operations have numbers below this one until another starts.
    [[nodiscard]] std::uint64_t next_number() const noexcept { return started_; }

    /// Returns false for a malformed message.
    bool on_reply(Partner& from, Bytes message) noexcept;
    void transferred(Transfer& transfer) noexcept;
    /// Fails the operations of a peer that has been lost.
    void abandon(Partner& partner) noexcept;

    [[nodiscard]] bool idle() const noexcept { return sending_.empty(); }
    int progress() noexcept;

  private:
    struct Row : Transfer {
        Operation* operation = nullptr;
    };

    static bool suits_transfers(const Operation& operation) noexcept;
    void start_transfers(Operation& operation, const Handle& handle) noexcept;
    /// Returns how many messages have gone.
    int send_what_fits(Partner& to) noexcept;
    bool send_next_message(Partner& to, Operation& operation) noexcept;
    /// Writes the next message's rows behind room for its AccessHead, and returns its size in data.
    std::size_t cut(const Operation& operation, const Peer& peer) noexcept;
    /// Empty while that much of a device's data is on its way to the host.
    std::optional<Payload> data_of(Operation& operation, std::size_t size) noexcept;
    void fail(Operation& operation, Error error) noexcept;
    /// Drops one of its holds, and ends it if that was the last.
    void release(Operation& operation) noexcept;
    void retire(Operation& operation) noexcept;

    /// It has the way back to us, for its notify().
    struct Kept : Operation {
        Origin* owner = nullptr;
    };

    Transport& transport_;
    Protocol& protocol_;
    Recycler<Kept> operations_;
    Recycler<Row> rows_;
    List<Partner> sending_;
    std::uint64_t started_ = 0;
    std::vector<std::byte> head_;  // of the next message
};

}  // namespace vrdma::windows
