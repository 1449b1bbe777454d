// How two ranks come to a connection, and to a new one when it breaks.
//
// Both sides run the same steps, so it does not matter who starts or whether both do. Each repeats
// a Hello for its epoch until it has heard that the other is armed. The higher epoch wins, and a
// side that takes one up kills its old queue pairs before it says so: by the time that anything is
// replayed, nothing from before can land. The epoch picks the route, so each new one tries the
// next.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>

#include "core/clock.hpp"
#include "verbs/connection.hpp"
#include "verbs/datagram_port.hpp"

namespace vrdma::verbs {

struct Hello {
    std::uint64_t secret;  // of the addressee, which only the connected jobs know
    PeerId from;
    std::uint32_t version;
    std::uint32_t epoch;
    ConnectionEnd end;
    Card card;
    std::uint8_t armed;
    std::uint8_t wants_reply;
    std::uint8_t leaving;
    std::array<std::uint8_t, 5> reserved;
};
static_assert(sizeof(Hello) <= DatagramPort::max_size);

/// What the data path has to learn of.
struct News {
    enum class Kind : std::uint8_t {
        created,    // the connection may receive from now on, and its forerunner is dead
        usable,     // it may send, too
        left,       // the peer has finalized
        lost,       // `text` says why
        port_down,  // `text` names it
        port_up,
    };
    Kind kind;
    PeerId peer = 0;
    Card card{};
    std::shared_ptr<Connection> connection{};
    std::string text{};
};

/// Not safe for use from two threads at once.
class Handshakes {
  public:
    /// Throws std::system_error.
    Handshakes(const Services& services, Rails& rails, std::function<void(News)> publish);

    [[nodiscard]] const Card& card() const noexcept { return card_; }
    [[nodiscard]] const std::deque<DatagramPort>& ports() const noexcept { return ports_; }

    /// Asks for a connection later than `failed_epoch`, which is 0 for the first one.
    void connect(PeerId peer, const Card& card, std::uint32_t failed_epoch);
    /// Asks the peer for a sign of life, and reports it lost if none comes.
    void probe(PeerId peer);
    /// Kills the connection to the peer, and makes no more.
    void drop(PeerId peer);
    /// Handles what has arrived and what is due. Returns when to call again at the latest.
    std::optional<Millis> service();
    /// Tells every peer that we are going.
    void leave() noexcept;

  private:
    struct Link {
        PeerId peer = 0;
        Card card{};
        std::vector<Route> routes;
        std::uint32_t epoch = 0;
        std::shared_ptr<Connection> connection;
        bool armed = false;
        bool usable = false;
        bool ended = false;

        bool waiting = false;  // for a Hello; the rest counts only while we are
        Millis since{};
        Millis next_try{};
        Millis pause{};
        Millis next_route{};
        std::string trouble;  // the last local failure, for the error message

        [[nodiscard]] Route route() const { return routes[(epoch - 1) % routes.size()]; }
    };

    Link* find_or_add(PeerId peer, const Card& card);
    void begin(Link& link, std::uint32_t epoch);
    void wait(Link& link);
    void greet(Link& link, const ConnectionEnd* other = nullptr);
    void send(const Link& link, bool leaving);
    void on_hello(const Hello& hello);
    void on_timer(Link& link);
    void end(Link& link, News::Kind kind, std::string why);
    static void disconnect(Link& link) noexcept;

    const PeerId me_;
    const Millis timeout_;
    Rails& rails_;
    std::function<void(News)> publish_;
    std::deque<DatagramPort> ports_;
    Card card_{};
    std::unordered_map<PeerId, Link> links_;
    std::vector<Link*> waiting_;
};

}  // namespace vrdma::verbs
