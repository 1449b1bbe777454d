// The receiving side of a long message, once it is matched: we read it, or have the sender push it.
#pragma once

#include "matching/channel.hpp"

namespace vrdma::matching {

class Rendezvous {
  public:
    explicit Rendezvous(Channel& channel) : channel_(channel) {}

    /// The receive's status and outcome are those of its match.
    void start(Request& receive, Endpoint& from, const Rts& rts) noexcept;
    /// False if no receive waits for it.
    bool on_data(Endpoint& from, Bytes data) noexcept;
    void transferred(Transfer& transfer) noexcept;

    /// Whether no receive waits for Data.
    [[nodiscard]] bool idle() const noexcept { return awaiting_ == 0; }
    [[nodiscard]] const List<Incoming>& reading() const noexcept { return reading_; }
    /// Fails those that wait for a peer that was lost.
    void abandon(Endpoint& endpoint) noexcept;

  private:
    [[nodiscard]] bool may_read(const Payload& payload, Peer& owner, const Rts& rts) const noexcept;
    void stop_awaiting(Incoming& incoming, Outcome outcome) noexcept;

    Channel& channel_;
    Recycler<Incoming> incoming_;
    List<Incoming> reading_;  // those that the transport has
    std::size_t awaiting_ = 0;
};

}  // namespace vrdma::matching
