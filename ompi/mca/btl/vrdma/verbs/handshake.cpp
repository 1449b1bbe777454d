#include "verbs/handshake.hpp"

#include <algorithm>
#include <utility>

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// A Hello is repeated after half of the time waited so far, within these bounds. The longest is for
// a dead rail beside a live one, where all that is at stake is how soon a repair is noticed.
constexpr Millis shortest_pause = 20ms;
constexpr Millis longest_urgent_pause = 500ms;
constexpr Millis longest_pause = 5s;
// After this long with no answer, spare routes are tried, and one that alone is silent is given up.
constexpr Millis patience = 3s;
// Finding a port that is not there takes long. After this, what has arrived comes first.
constexpr Millis longest_turn = 100ms;
// A turn that comes later than this was kept from running, as in a job that is suspended.
constexpr Millis longest_delay = 2s;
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

Handshakes::Link& Handshakes::find_or_add(PeerId peer, const Card& card) {
    const auto [entry, added] = links_.try_emplace(peer);
    Link& link = entry->second;
    if (added) {
        link.peer = peer;
        link.card = card;
        for (const Route route : routes_between(card_, card, me_ < peer)) {
            Path& path = link.paths.emplace_back();
            path.route = route;
            path.index = link.paths.size() - 1;
        }
    }
    return link;
}

void Handshakes::connect(PeerId peer, const Card& card) {
    Link& link = find_or_add(peer, card);
    for (Path& path : link.paths) {
        if (path.epoch == 0 && !path.route.spare) {
            begin(link, path, 1);
            greet(link, path);
        }
    }
}

void Handshakes::renew(PeerId peer, std::size_t route, std::uint32_t failed_epoch) {
    Link& link = links_.at(peer);
    if (route < link.paths.size() && link.paths[route].epoch == failed_epoch) {
        begin(link, link.paths[route], failed_epoch + 1);
        ask_everywhere(link);
    }
}

void Handshakes::probe(PeerId peer) {
    const auto found = links_.find(peer);
    if (found != links_.end() && !found->second.probed_since) {
        found->second.probed_since = now();
        ask_everywhere(found->second);
    }
}

void Handshakes::drop(PeerId peer) {
    Link& link = links_[peer];
    for (const Path& path : link.paths) {
        if (path.connection) {
            path.connection->kill();
        }
    }
    link.paths = std::vector<Path>();
}

/// The timer greets on routes that are down, which can be slow, after this has on those that work.
void Handshakes::ask_everywhere(Link& link) {
    for (Path& path : link.paths) {
        if (path.usable) {
            wait(link, path);
            greet(link, path);
        } else {
            path.next_try = now();
        }
    }
}

void Handshakes::begin(Link& link, Path& path, std::uint32_t epoch) {
    if (path.connection) {
        path.connection->kill();
        path.connection.reset();
        path.armed = path.usable = false;
        report(link, path);
    }
    path.epoch = epoch;
    path.waiting_since.reset();
    wait(link, path);
}

void Handshakes::wait(Link& link, Path& path) {
    if (!path.waiting_since) {
        path.waiting_since = now();
        path.next_try = now() + shortest_pause;
    }
    if (!std::exchange(link.listed, true)) {
        waiting_.push_back(&link);
    }
}

/// Does as much as can be done for this epoch, and says how far we are.
void Handshakes::greet(Link& link, Path& path, const ConnectionEnd* other) {
    Rail& rail = rails_[path.route.mine];
    if (rail.gone) {
        link.trouble = rail.port.name + " has failed";
        return;
    }
    try {
        if (!path.connection) {
            path.connection = std::make_shared<Connection>(rail, path.index, path.epoch);
            report(link, path);
        }
        if (other != nullptr) {
            path.connection->arm(link.card.ports[path.route.theirs], *other);
            path.armed = true;
        } else {
            send(link, path, false);
        }
    } catch (const std::system_error& error) {
        link.trouble = error.what();  // a link that is down fails some of these, so try again
    }
}

void Handshakes::send(const Link& link, const Path& path, bool leaving) {
    Hello hello{};
    hello.secret = link.card.secret;
    hello.from = me_;
    hello.version = wire_version;
    hello.route = path.index;
    hello.armed = path.armed ? 1 : 0;
    hello.wants_reply = path.waiting_since ? 1 : 0;
    hello.leaving = leaving ? 1 : 0;
    for (const Path& each : link.paths) {
        hello.epochs[each.index] = each.epoch;
    }
    hello.end = path.connection->end();
    hello.card = card_;
    ports_[path.route.mine].send(link.card.ports[path.route.theirs], encode(hello));
}

void Handshakes::report(const Link& link, const Path& path) {
    publish_({News::Kind::route, link.peer, link.card, path.index, path});
}

void Handshakes::take_epochs(Link& link, const Hello& hello) {
    for (Path& path : link.paths) {
        const std::uint32_t theirs = hello.epochs[path.index];
        if (theirs > path.epoch) {
            begin(link, path, theirs);
        }
        if (theirs > path.peer_epoch) {
            path.peer_epoch = theirs;
            report(link, path);
        }
    }
}

void Handshakes::on_hello(const Hello& hello) {
    if (hello.secret != card_.secret || hello.version != wire_version) {
        return;
    }
    Link& link = find_or_add(hello.from, hello.card);
    if (link.card.secret != hello.card.secret || hello.route >= link.paths.size() ||
        hello.epochs[hello.route] == 0) {
        return;
    }
    if (hello.leaving != 0) {
        end(link, News::Kind::left, {});
        return;
    }
    take_epochs(link, hello);
    Path& path = link.paths[hello.route];
    if (hello.epochs[hello.route] == path.epoch) {
        if (!path.armed) {
            greet(link, path, &hello.end);
        }
        if (!path.armed) {
            return;  // the timer tries again; an answer now would start a storm
        }
        if (hello.armed != 0) {
            link.last_heard = now();
            link.probed_since.reset();
            link.trouble.clear();
            if (std::ranges::all_of(link.paths,
                                    [](const Path& p) { return p.peer_epoch == p.epoch; })) {
                path.waiting_since.reset();
            }
            if (!std::exchange(path.usable, true)) {
                report(link, path);
            }
        }
    }
    if (hello.wants_reply != 0) {
        greet(link, path);
    }
}

void Handshakes::on_timer(Link& link, Path& path) {
    const Millis waited = now() - *path.waiting_since;
    if (path.usable && link.last_heard - *path.waiting_since >= patience) {
        renew(link.peer, path.index, path.epoch);  // the device may never say so itself
        return;
    }
    if (link.probed_since && now() - *link.probed_since >= patience) {
        for (Path& spare : link.paths) {
            if (spare.epoch == 0) {
                begin(link, spare, 1);
            }
        }
    }
    greet(link, path);
    const bool urgent = link.probed_since || path.usable;
    path.next_try = now() + std::clamp(waited / 2, shortest_pause,
                                       urgent ? longest_urgent_pause : longest_pause);
}

void Handshakes::end(Link& link, News::Kind kind, std::string why) {
    drop(link.peer);
    publish_({kind, link.peer, link.card, 0, {}, std::move(why)});
}

/// Time in which we could neither ask nor listen is not held against a peer or a route.
void Handshakes::excuse(Millis absence) {
    const auto put_off = [absence](std::optional<Millis>& since) {
        if (since) {
            since = std::min(*since + absence, now());
        }
    };
    for (Link* link : waiting_) {
        put_off(link->probed_since);
        for (Path& path : link->paths) {
            put_off(path.waiting_since);
        }
    }
}

/// Returns when it is next due, which is never once it waits for nothing.
Millis Handshakes::attend(Link& link, Millis began) {
    if (link.probed_since && !link.paths.empty() && began - *link.probed_since >= timeout_) {
        end(link, News::Kind::lost, link.trouble.empty() ? "no answer" : link.trouble);
    }
    for (Path& path : link.paths) {
        if (path.waiting_since && began >= path.next_try && now() - began < longest_turn) {
            on_timer(link, path);
        }
    }
    Millis due = Millis::max();
    for (const Path& path : link.paths) {
        due = path.waiting_since ? std::min(due, path.next_try) : due;
    }
    return due;
}

std::optional<Millis> Handshakes::service() {
    Millis next = Millis::max();
    for (const Rail& rail : rails_) {
        try {
            ports_[rail.index].receive([this](Bytes datagram) {
                if (const auto hello = decode<Hello>(datagram)) {
                    on_hello(*hello);
                }
            });
        } catch (const std::system_error&) {  // its queue pair would not start again yet
            next = rail.gone ? next : now() + longest_urgent_pause;
        }
    }
    const Millis began = now();
    if (began - longest_delay > due_) {
        excuse(began - longest_delay - due_);
    }
    std::erase_if(waiting_, [&](Link* link) {
        const Millis due = attend(*link, began);
        next = std::min(next, due);
        link->listed = due != Millis::max();
        return !link->listed;
    });
    due_ = std::max(next, began);
    return next != Millis::max() ? std::optional(next) : std::nullopt;
}

void Handshakes::leave() noexcept {
    for (const auto& [peer, link] : links_) {
        for (const Path& path : link.paths) {
            try {
                for (int i = 0; path.armed && i < goodbyes; ++i) {
                    send(link, path, true);
                }
            } catch (const std::system_error&) {
                continue;  // there is no path; if the peer waits for us, its timeout ends that
            }
        }
    }
    for (DatagramPort& port : ports_) {
        port.linger();
    }
}

}  // namespace vrdma::verbs
