// The control thread, and the seam between the data path and the making of connections.
//
// The thread sleeps until a datagram, a port event or a retry is due, so a rank that is computing
// can be connected to, probed and reset. It never calls Open MPI, nor the rest of the transport.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "verbs/handshake.hpp"

namespace vrdma::verbs {

class Connector {
  public:
    /// Throws std::system_error.
    Connector(const Services& services, Rails& rails);
    Connector(const Connector&) = delete;
    Connector& operator=(const Connector&) = delete;
    ~Connector();

    [[nodiscard]] const Card& card() const noexcept { return handshakes_.card(); }

    /// These four have the thread call their namesakes in Handshakes.
    void connect(PeerId peer, const Card& card) noexcept;
    void renew(PeerId peer, std::size_t route, std::uint32_t failed_epoch) noexcept;
    void probe(PeerId peer) noexcept;
    void drop(PeerId peer) noexcept;

    [[nodiscard]] bool has_news() const noexcept {
        return has_news_.load(std::memory_order_relaxed);
    }
    std::vector<News> take_news() noexcept;

  private:
    /// An eventfd.
    class Alarm {
      public:
        Alarm();
        Alarm(const Alarm&) = delete;
        Alarm& operator=(const Alarm&) = delete;
        ~Alarm();
        const int descriptor;
    };

    void order(std::function<void()> task) noexcept;
    void publish(News news);
    void run();
    void read_port_events(Rail& rail);

    Rails& rails_;
    std::mutex mutex_;  // for the two lists, and never held across a system call
    std::vector<std::function<void()>> orders_;
    std::vector<News> news_;
    std::atomic<bool> has_news_ = false;
    Handshakes handshakes_;  // the thread's alone, as is `stopping_`
    bool stopping_ = false;
    Alarm alarm_;
    std::thread thread_;
};

}  // namespace vrdma::verbs
