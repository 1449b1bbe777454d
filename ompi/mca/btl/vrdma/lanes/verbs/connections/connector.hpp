// The control thread, and the seam between the data path and the making of connections.
//
// The thread sleeps until a datagram, a port event or a retry is due, so a rank that is computing
// can be connected to, probed and reset. It never calls Open MPI, nor the rest of the transport.
//
// Where there are thread domains the queues have no lock. Only the data path then destroys a queue
// pair, as that changes the completion queue.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "core/thread.hpp"
#include "lanes/verbs/connections/port_monitor.hpp"
#include "lanes/verbs/ports/rails.hpp"

namespace vrdma::verbs {

class Connector {
  public:
    /// Throws std::system_error.
    Connector(const Services& services, Rails& rails, std::vector<Skipped> skipped,
              std::size_t max_connections);
    Connector(const Connector&) = delete;
    Connector& operator=(const Connector&) = delete;
    ~Connector();

    [[nodiscard]] const Address& first_address() const noexcept { return first_address_; }

    /// These two have the control thread call `task`.
    void submit(PeerId peer, const Address& address, std::function<void(Handshake&)> task) noexcept;
    void submit(std::function<void(PortMonitor&)> task) noexcept;

    [[nodiscard]] bool has_events() const noexcept {
        return has_events_.load(std::memory_order_relaxed);
    }
    std::vector<ControlEvent> take_events() noexcept;

    /// Waits until the thread is idle, and keeps it so for as long as the lock is held.
    [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(working_); }

  private:
    void enqueue(std::function<void()> task) noexcept;
    void publish(ControlEvent event);
    void run();
    void sleep_until(Millis due);
    Handshake& wake(PeerId peer, const Address& address);
    void wake(Handshake& handshake);
    Millis read_datagrams();
    Millis service_handshakes();

    std::mutex working_;  // the thread holds it, except in poll()
    std::mutex mutex_;    // for the two lists, and never held across a system call
    std::vector<std::function<void()>> orders_;
    std::vector<ControlEvent> events_;
    std::atomic<bool> has_events_ = false;
    Address first_address_{};
    FileDescriptor alarm_;  // an eventfd
    Alarm& background_;
    Bell& bell_;

    // Only the control thread uses the members below.
    ControlContext context_;
    PortMonitor ports_;
    std::unordered_map<PeerId, Handshake> handshakes_;
    std::vector<Handshake*> waiting_;
    bool stopping_ = false;

    std::thread thread_;
};

}  // namespace vrdma::verbs
