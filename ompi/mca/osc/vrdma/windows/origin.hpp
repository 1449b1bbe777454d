// A rank as the origin of accesses. A put or a get of long rows is a transfer of the pipeline's for
// each, which needs nothing of the target where a lane can reach its memory. All else goes as
// messages, in order, each of which holds whole elements and says where they go.
//
// In a mapped window the origin carries out each access itself.
//
// MPI orders only accumulates, but programs rely on the order that Open MPI's own windows keep. So
// an access never overtakes an earlier one whose bytes it overlaps. Within a node, where programs
// poll for a flag behind their data, a short write also follows all earlier messages and long
// transfers, and a message follows all earlier accesses.
//
// Few messages ask for a reply, so accumulates stream. The bytes that no reply has answered are
// bounded, and with them what a slow target must keep.
#pragma once

#include "ompi/mca/osc/vrdma/windows/effects.hpp"

namespace vrdma::windows {

/// The caller of each function holds the lock.
class Origin {
  public:
    /// A mapped window's latch is held for at most this many bytes at a time.
    static constexpr std::size_t longest_piece = std::size_t{256} << 10U;

    Origin(ProtocolFace transport, Protocol& protocol)
        : transport_(transport), protocol_(protocol) {}

    /// Returns an operation whose caller-filled members have their defaults.
    Operation& make_operation() noexcept;
    /// Takes back an operation that has not been started.
    void discard(Operation& operation) noexcept;

    /// Whether one message would hold all of it, and no transfer would be better.
    static bool is_one_message(const Operation& operation, const Peer& peer) noexcept;
    /// Starts an operation whose address is set.
    void start(Partner& to, Operation& operation) noexcept;
    /// Asks for a reply if one is needed, so that the operations started so far are
    /// complete at the target once they have ended here.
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

    static bool is_better_as_message(const Partner& to, const Operation& operation) noexcept;
    /// Whether a transfer could overtake messages that must come before it.
    static bool must_follow_messages(Partner& to, const Operation& operation) noexcept;
    /// Whether it has to wait until earlier transfers have ended.
    static bool must_follow_transfers(const Partner& to, const Operation& operation) noexcept;
    [[gnu::noinline]] static bool suits_transfers(const Operation& operation) noexcept;
    [[gnu::noinline]] void start_transfers(Operation& operation) noexcept;
    /// Returns how many steps it has taken.
    int send_what_fits(Partner& to) noexcept;
    /// These return false if the operation must wait.
    bool take_step(Partner& to, Operation& operation) noexcept;
    bool send_next_message(Partner& to, Operation& operation) noexcept;
    [[gnu::noinline]] bool apply_next_piece(Partner& to, Operation& operation) noexcept;
    /// Gives the operation the target's old bytes from `offset` on.
    void fill_result(Operation& operation, std::size_t offset, Bytes data) noexcept;
    [[gnu::noinline]] void write_to_device(Operation& operation, std::size_t offset,
                                           Bytes data) noexcept;
    /// Writes the next message's rows, behind room for its AccessHead. Returns how many bytes of
    /// data it will carry. Rows and data together take at most that `room`.
    [[gnu::noinline]] std::size_t cut_rows(const Operation& operation, std::size_t room) noexcept;
    /// Empty while that much of a device's data is on its way to the host.
    std::optional<Payload> data_of(Operation& operation, std::size_t size) noexcept;
    [[gnu::noinline]] std::optional<Payload> read_back(Operation& operation,
                                                       std::size_t size) noexcept;
    [[gnu::noinline]] void fail(Operation& operation, Error error) noexcept;
    /// Drops one reference to the operation, and ends it if that was the last.
    void release(Operation& operation) noexcept;
    /// Has a program's thread tell the operation's attachment, and then retire it.
    [[gnu::noinline]] void hand_back(Operation& operation) noexcept;
    void retire(Operation& operation) noexcept;

    /// An operation with a pointer back to this Origin, for its notify().
    struct Kept : Operation {
        Origin* owner = nullptr;
    };

    const ProtocolFace transport_;
    Protocol& protocol_;
    Recycler<Kept> operations_;
    Recycler<Row> rows_;
    List<Partner> sending_;
    std::uint64_t started_ = 0;
    Effects effects_;
    /// That of the next message. It always has room for an AccessHead.
    std::vector<std::byte> head_ = std::vector<std::byte>(sizeof(AccessHead));
};

}  // namespace vrdma::windows
