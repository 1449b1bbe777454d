#include "lanes/verbs/connections/connector.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// While there is no room for a queue pair, timers wait this long and fire together. A message still
// wakes the thread.
constexpr Millis crowded_pause = 100ms;
// Looking for a port that is not there takes long. After this time, the thread breaks off to read
// what has arrived.
constexpr Millis longest_turn = 100ms;
// If the thread wakes this much too late, it was kept from running, as in a job that is suspended.
constexpr Millis longest_delay = 2s;

}  // namespace

Connector::Connector(const Services& services, Rails& rails, std::vector<Skipped> skipped,
                     std::size_t max_connections)
    : alarm_("eventfd", eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      background_(services.alarm),
      bell_(services.bell),
      context_{services.me, services.settings.peer_timeout, max_connections,
               [this](ControlEvent event) { publish(std::move(event)); }},
      ports_(context_, services.settings, std::move(skipped)) {
    context_.address.secret = make_secret();
    for (ControlPort& port : rails.control_ports()) {
        ports_.add(port);
    }
    first_address_ = context_.address;
    ports_.forget_changes();
    thread_ = start_thread("vrdma-control", [this] { run(); });
}

Connector::~Connector() {
    enqueue([this] {
        stopping_ = true;
        for (auto& [peer, handshake] : handshakes_) {
            handshake.say_goodbye();
            wake(handshake);
        }
    });
    thread_.join();
    for (ControlPort* port : context_.ports) {
        if (port != nullptr) {
            port->linger();
        }
    }
}

void Connector::submit(PeerId peer, const Address& address,
                       std::function<void(Handshake&)> task) noexcept {
    enqueue([this, peer, address, task = std::move(task)] {
        Handshake& handshake = wake(peer, address);
        handshake.take_address(address);  // a datagram may have brought a newer one
        task(handshake);
    });
}

void Connector::submit(std::function<void(PortMonitor&)> task) noexcept {
    enqueue([this, task = std::move(task)] { task(ports_); });
}

void Connector::enqueue(std::function<void()> task) noexcept {
    std::unique_lock lock(mutex_);
    orders_.push_back(std::move(task));
    const bool is_first = orders_.size() == 1;
    lock.unlock();
    if (is_first) {
        eventfd_write(alarm_.number, 1);
    }
}

void Connector::publish(ControlEvent event) {
    std::unique_lock lock(mutex_);
    events_.push_back(std::move(event));
    const bool is_first = !has_events_.exchange(true);
    lock.unlock();
    if (is_first) {
        bell_.ring();
        background_.ring();
    }
}

std::vector<ControlEvent> Connector::take_events() noexcept {
    const std::scoped_lock lock(mutex_);
    has_events_ = false;
    return std::exchange(events_, {});
}

Handshake& Connector::wake(PeerId peer, const Address& address) {
    Handshake& handshake = handshakes_.try_emplace(peer, context_, peer, address).first->second;
    wake(handshake);
    return handshake;
}

void Connector::wake(Handshake& handshake) {
    if (!std::exchange(handshake.listed, true)) {
        waiting_.push_back(&handshake);
    }
}

void Connector::sleep_until(Millis due) {
    std::vector<pollfd> polled{{alarm_.number, POLLIN, 0}};
    for (const int descriptor : ports_.descriptors()) {
        polled.push_back({descriptor, POLLIN, 0});
    }
    const Millis sleep = due == Millis::max() ? -1ms : std::max(due - now(), 1ms);
    working_.unlock();
    poll(polled.data(), polled.size(), static_cast<int>(sleep.count()));
    working_.lock();
    eventfd_t unused = 0;
    eventfd_read(alarm_.number, &unused);
}

void Connector::run() {
    const std::scoped_lock working(working_);
    for (Millis due = now();
         !stopping_ || std::ranges::any_of(waiting_, &Handshake::is_saying_goodbye);) {
        sleep_until(due);
        if (const Millis absence = now() - longest_delay; absence > due) {
            for (Handshake* handshake : waiting_) {
                handshake->excuse(absence - due);
            }
        }
        context_.said_crowded = false;
        std::unique_lock lock(mutex_);
        const std::vector<std::function<void()>> tasks = std::exchange(orders_, {});
        lock.unlock();
        for (const auto& task : tasks) {
            task();
        }
        if (const std::optional<RailSet> moved = ports_.service()) {
            publish(events::OwnAddressChanged{context_.address});
            for (auto& [peer, handshake] : handshakes_) {
                handshake.on_own_change(*moved);
                wake(handshake);
            }
        }
        due = read_datagrams();
        Millis timers = service_handshakes();
        timers = std::max(timers, now() + (context_.said_crowded ? crowded_pause : 0ms));
        due = std::max(now(), std::min({due, timers, ports_.due()}));
    }
}

/// Returns when to call again at the latest.
Millis Connector::read_datagrams() {
    const auto take = [this](Bytes datagram) {
        const auto message = decode<ControlMessage>(datagram);
        if (message && message->secret == context_.address.secret &&
            message->version == wire_version) {
            wake(message->from, message->address).on_message(*message);
        }
    };
    Millis due = Millis::max();
    for (ControlPort* port : context_.ports) {
        if (port == nullptr || port->rail().gone) {
            continue;
        }
        // The next turn tells the peers if mending has changed its number.
        const bool was_broken = port->is_broken();
        if (port->receive(take) || was_broken != port->is_broken()) {
            due = now();
        } else if (was_broken) {
            due = std::min(due, now() + 100ms);
        }
    }
    return due;
}

Millis Connector::service_handshakes() {
    context_.young_requests = 0;
    for (const Handshake* handshake : waiting_) {
        context_.young_requests += handshake->young_requests();
    }
    const Millis began = now();
    Millis next = Millis::max();
    std::erase_if(waiting_, [&](Handshake* handshake) {
        const Millis time = now();
        const Millis due = time - began < longest_turn ? handshake->service(time) : time;
        next = std::min(next, due);
        handshake->listed = due != Millis::max();
        return !handshake->listed;
    });
    return next;
}

}  // namespace vrdma::verbs
