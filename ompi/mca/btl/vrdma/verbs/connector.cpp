#include "verbs/connector.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <csignal>
#include <utility>

namespace vrdma::verbs {
namespace {

/// While it lives, new threads start with all signals blocked, and so take none of the program's.
class SignalsBlocked {
  public:
    SignalsBlocked() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before_);
    }
    SignalsBlocked(const SignalsBlocked&) = delete;
    SignalsBlocked& operator=(const SignalsBlocked&) = delete;
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  private:
    sigset_t before_{};
};

}  // namespace

Connector::Alarm::Alarm() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    check("eventfd", std::min(descriptor, 0));
}

Connector::Alarm::~Alarm() {
    close(descriptor);
}

Connector::Connector(const Services& services, Rails& rails)
    : rails_(rails), handshakes_(services, rails, [this](News news) { publish(std::move(news)); }) {
    for (const Rail& rail : rails) {
        make_non_blocking(rail.port.context->async_fd);
    }
    const SignalsBlocked blocked;
    thread_ = std::thread([this] { run(); });
    pthread_setname_np(thread_.native_handle(), "vrdma-control");
}

Connector::~Connector() {
    order([this] { stopping_ = true; });
    thread_.join();
    handshakes_.leave();
}

void Connector::connect(PeerId peer, const Card& card) noexcept {
    order([this, peer, card] { handshakes_.connect(peer, card); });
}

void Connector::renew(PeerId peer, std::size_t route, std::uint32_t failed_epoch) noexcept {
    order([this, peer, route, failed_epoch] { handshakes_.renew(peer, route, failed_epoch); });
}

void Connector::probe(PeerId peer) noexcept {
    order([this, peer] { handshakes_.probe(peer); });
}

void Connector::drop(PeerId peer) noexcept {
    order([this, peer] { handshakes_.drop(peer); });
}

void Connector::order(std::function<void()> task) noexcept {
    {
        const std::scoped_lock lock(mutex_);
        orders_.push_back(std::move(task));
    }
    eventfd_write(alarm_.descriptor, 1);
}

void Connector::publish(News news) {
    const std::scoped_lock lock(mutex_);
    news_.push_back(std::move(news));
    has_news_ = true;
}

std::vector<News> Connector::take_news() noexcept {
    const std::scoped_lock lock(mutex_);
    has_news_ = false;
    return std::exchange(news_, {});
}

void Connector::run() {
    std::vector<pollfd> watched{{alarm_.descriptor, POLLIN, 0}};
    for (const Rail& rail : rails_) {
        watched.push_back({rail.port.context->async_fd, POLLIN, 0});
        watched.push_back({handshakes_.ports()[rail.index].descriptor(), POLLIN, 0});
    }
    while (!stopping_) {
        const std::optional<Millis> due = handshakes_.service();
        const Millis sleep = due ? std::max(*due - now(), Millis(1)) : Millis(-1);
        poll(watched.data(), watched.size(), static_cast<int>(sleep.count()));

        eventfd_t unused = 0;
        eventfd_read(alarm_.descriptor, &unused);
        std::unique_lock lock(mutex_);
        const std::vector<std::function<void()>> tasks = std::exchange(orders_, {});
        lock.unlock();
        for (const auto& task : tasks) {
            task();
        }
        for (Rail& rail : rails_) {
            read_port_events(rail);
        }
        for (pollfd& entry : watched) {
            if ((entry.revents & (POLLERR | POLLHUP | POLLNVAL)) != 0) {
                entry.fd = -1;  // its device is gone, and it would wake us without end
            }
        }
    }
}

void Connector::read_port_events(Rail& rail) {
    // A queue pair's errors are not acted on here: they show as failed work requests at one end.
    for (ibv_async_event event{}; ibv_get_async_event(rail.port.context.get(), &event) == 0;) {
        const ibv_event_type type = event.event_type;
        const bool ours = (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE) &&
                          event.element.port_num == rail.port.number;
        ibv_ack_async_event(&event);
        if (ours) {
            publish(
                {.kind = type == IBV_EVENT_PORT_ERR ? News::Kind::port_down : News::Kind::port_up,
                 .index = rail.index});
        } else if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
                   type == IBV_EVENT_SRQ_ERR) {
            publish({.kind = News::Kind::device_gone, .index = rail.index});
        }
    }
}

}  // namespace vrdma::verbs
