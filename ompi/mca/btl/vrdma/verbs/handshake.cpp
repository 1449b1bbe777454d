#include "verbs/handshake.hpp"

#include <algorithm>
#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

constexpr Millis first_pause = 20ms;
constexpr Millis longest_pause = 500ms;
// A route gets this long to answer, and longer the longer the wait, in case the peer is only slow.
constexpr Millis least_patience = 1s;
// Nobody answers a goodbye, so it is said more than once.
constexpr int goodbyes = 2;

}  // namespace

Handshakes::Handshakes(const Services& services, Rails& rails, std::function<void(News)> publish)
    : me_(services.me),
      timeout_(services.settings.peer_timeout),
      rails_(rails),
      publish_(std::move(publish)) {
    card_.secret = make_secret();
    for (Rail& rail : rails) {
        card_.ports[card_.port_count++] = ports_.emplace_back(services.registry, rail).address();
    }
}

Handshakes::Link* Handshakes::find_or_add(PeerId peer, const Card& card) {
    Link& link = links_[peer];
    if (link.routes.empty()) {
        link.peer = peer;
        link.card = card;
        link.routes = routes_between(card_, card, me_ < peer);
    }
    return link.routes.empty() || link.ended || link.card.secret != card.secret ? nullptr : &link;
}

void Handshakes::connect(PeerId peer, const Card& card, std::uint32_t failed_epoch) {
    Link* link = find_or_add(peer, card);
    if (link != nullptr && link->epoch == failed_epoch) {
        begin(*link, failed_epoch + 1);
        greet(*link);
    }
}

void Handshakes::probe(PeerId peer) {
    const auto found = links_.find(peer);
    if (found != links_.end() && found->second.usable && !found->second.waiting) {
        wait(found->second);
        greet(found->second);
    }
}

void Handshakes::drop(PeerId peer) {
    Link& link = links_[peer];
    disconnect(link);
    link.ended = true;
    link.waiting = false;
}

void Handshakes::disconnect(Link& link) noexcept {
    if (link.connection) {
        link.connection->kill();
        link.connection.reset();
    }
    link.armed = link.usable = false;
}

void Handshakes::begin(Link& link, std::uint32_t epoch) {
    disconnect(link);
    link.epoch = epoch;
    wait(link);
}

void Handshakes::wait(Link& link) {
    const Millis time = now();
    if (!link.waiting) {
        link.waiting = true;
        link.since = time;
        link.trouble.clear();
        if (std::ranges::find(waiting_, &link) == waiting_.end()) {
            waiting_.push_back(&link);
        }
    }
    link.pause = first_pause;
    link.next_try = time + link.pause;
    link.next_route = time + least_patience + (time - link.since) / 4;
}

/// Does as much as can be done for this epoch, and says how far we are.
void Handshakes::greet(Link& link, const ConnectionEnd* other) {
    try {
        const Route route = link.route();
        if (!link.connection) {
            link.connection = std::make_shared<Connection>(rails_[route.mine], route.theirs,
                                                           link.peer, link.epoch);
            publish_({News::Kind::created, link.peer, link.card, link.connection});
        }
        if (other != nullptr && !link.armed) {
            link.connection->arm(link.card.ports[route.theirs], *other);
            link.armed = true;
        } else {
            send(link, false);
        }
    } catch (const std::system_error& error) {
        link.trouble = error.what();  // a link that is down fails some of these, so try again
    }
}

void Handshakes::send(const Link& link, bool leaving) {
    Hello hello{};
    hello.secret = link.card.secret;
    hello.from = me_;
    hello.version = wire_version;
    hello.epoch = link.epoch;
    hello.end = link.connection->end();
    hello.card = card_;
    hello.armed = link.armed ? 1 : 0;
    hello.wants_reply = link.waiting ? 1 : 0;
    hello.leaving = leaving ? 1 : 0;
    ports_[link.route().mine].send(link.card.ports[link.route().theirs], encode(hello));
}

void Handshakes::on_hello(const Hello& hello) {
    if (hello.secret != card_.secret || hello.version != wire_version || hello.epoch == 0) {
        return;
    }
    Link* link = find_or_add(hello.from, hello.card);
    if (link == nullptr) {
        return;
    }
    if (hello.leaving != 0) {
        end(*link, News::Kind::left, {});
        return;
    }
    if (hello.epoch > link->epoch) {
        begin(*link, hello.epoch);
    }
    if (hello.epoch == link->epoch) {
        if (!link->armed) {
            greet(*link, &hello.end);
        }
        if (!link->armed) {
            return;  // the timer tries again; an answer now would start a storm
        }
        if (hello.armed != 0) {
            link->waiting = false;
            if (!std::exchange(link->usable, true)) {
                publish_({News::Kind::usable, link->peer, link->card, link->connection});
            }
        }
    }
    if (hello.wants_reply != 0) {
        greet(*link);
    }
}

void Handshakes::on_timer(Link& link) {
    const Millis time = now();
    if (time - link.since >= timeout_) {
        end(link, News::Kind::lost, link.trouble.empty() ? "no answer" : link.trouble);
        return;
    }
    if (link.routes.size() > 1 && time >= link.next_route) {
        begin(link, link.epoch + 1);
    } else {
        link.pause = std::min(2 * link.pause, longest_pause);
    }
    greet(link);
    link.next_try = now() + link.pause;
}

void Handshakes::end(Link& link, News::Kind kind, std::string why) {
    drop(link.peer);
    publish_({kind, link.peer, link.card, nullptr, std::move(why)});
}

std::optional<Millis> Handshakes::service() {
    std::optional<Millis> next;
    for (DatagramPort& port : ports_) {
        try {
            port.receive([this](Bytes datagram) {
                if (const auto hello = decode<Hello>(datagram)) {
                    on_hello(*hello);
                }
            });
        } catch (const std::system_error&) {
            next = now() + longest_pause;  // its queue pair would not start again yet
        }
    }
    std::erase_if(waiting_, [&](Link* link) {
        if (link->waiting && now() >= link->next_try) {
            on_timer(*link);
        }
        if (link->waiting) {
            next = std::min(next.value_or(Millis::max()), link->next_try);
        }
        return !link->waiting;
    });
    return next;
}

void Handshakes::leave() noexcept {
    for (auto& [peer, link] : links_) {
        try {
            for (int i = 0; link.connection && i < goodbyes; ++i) {
                send(link, true);
            }
        } catch (const std::system_error&) {
            continue;  // there is no path; if the peer waits for us, its timeout ends that
        }
    }
    for (DatagramPort& port : ports_) {
        port.linger();
    }
}

}  // namespace vrdma::verbs
