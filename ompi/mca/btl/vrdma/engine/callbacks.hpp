// What the transport needs from the program that it runs in: Open MPI, or a test.
#pragma once

#include "lanes/outbox.hpp"
#include "rma/memory_table.hpp"
#include "rma/staging.hpp"

namespace vrdma {

using rma::Transfer;

/// The background thread calls only what comes from PinCache. It leaves the rest to the program's
/// next progress call.
class TransportCallbacks : public PinCache {
  public:
    // These five are called with no lock held, and may call the transport.

    /// `message` is valid during the call.
    virtual void receive(Peer& from, Tag tag, Bytes message) noexcept = 0;
    /// A fragment has left the backlog.
    virtual void sent(Fragment& fragment) noexcept = 0;
    virtual void transferred(Transfer& transfer) noexcept = 0;
    /// Comes before the completions that it causes. `culprit` is null unless a peer is at fault.
    /// For a peer that has left normally, it comes only if something fails for want of that peer.
    virtual void fail(const Notice& why, Peer* culprit) noexcept = 0;
    /// A thread waits in the transport, and lets all else make progress that it might wait for.
    virtual void progress_others() noexcept {}

    /// Whether some of that cannot wake a thread that sleeps.
    [[nodiscard]] virtual bool others_need_polling() const noexcept { return false; }
    /// Whether the user wants a thread that waits to give way at once.
    [[nodiscard]] virtual bool yields_when_idle() const noexcept { return false; }

    // The callbacks below are called with the lock held, and may not call the transport.

    virtual void warn(const Notice& notice) noexcept = 0;
    virtual void log(const std::string& line) noexcept = 0;
    virtual void trace(const Peer& peer, const std::string& step,
                       std::chrono::system_clock::time_point time) noexcept = 0;

  protected:
    ~TransportCallbacks() = default;
};

}  // namespace vrdma
