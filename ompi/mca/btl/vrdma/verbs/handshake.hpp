// How two ranks come to a connection on each route, and to a new one when it breaks.
//
// Both sides run the same steps, so it does not matter who starts or whether both do. Each repeats
// a Hello on a route until it has heard that the other is armed there. The higher epoch wins, and a
// side that takes one up kills its old queue pairs before it says so. Every Hello tells the epochs
// of all routes, so a live one carries the word that nothing more can land through a dead one.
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
    std::uint8_t route;  // that it travels on, and that `armed` and `end` are about
    std::uint8_t armed;
    std::uint8_t wants_reply;
    std::uint8_t leaving;
    std::array<std::uint32_t, max_routes> epochs;  // 0 for a route that has not been tried
    ConnectionEnd end;
    Card card;
};
static_assert(sizeof(Hello) <= DatagramPort::max_size);

/// Where a route to a peer stands.
struct RouteState {
    std::shared_ptr<Connection> connection;  // it may receive, and all earlier ones are dead
    bool usable = false;                     // it may send, too
    std::uint32_t peer_epoch = 0;            // the peer has killed those before this one
};

/// What the data path has to learn of.
struct News {
    enum class Kind : std::uint8_t {
        route,      // the one of that `index` has a new `state`
        left,       // the peer has finalized
        lost,       // `text` says why
        port_down,  // these three are about the rail of that `index`
        port_up,
        device_gone,
    };
    Kind kind;
    PeerId peer = 0;
    Card card{};
    std::size_t index = 0;
    RouteState state{};
    std::string text{};
};

/// Not safe for use from two threads at once.
class Handshakes {
  public:
    /// Throws std::system_error.
    Handshakes(const Services& services, Rails& rails, std::function<void(News)> publish);

    [[nodiscard]] const Card& card() const noexcept { return card_; }
    [[nodiscard]] const std::deque<DatagramPort>& ports() const noexcept { return ports_; }

    /// Asks for a connection on each route but the spare ones.
    void connect(PeerId peer, const Card& card);
    /// Asks for one in place of that of `failed_epoch`.
    void renew(PeerId peer, std::size_t route, std::uint32_t failed_epoch);
    /// Asks the peer for a sign of life, and reports it lost if none comes on any route.
    void probe(PeerId peer);
    /// Kills the connections to the peer, and makes no more.
    void drop(PeerId peer);
    /// Handles what has arrived and what is due. Returns when to call again at the latest.
    std::optional<Millis> service();
    /// Tells every peer that we are going.
    void leave() noexcept;

  private:
    struct Path : RouteState {
        Route route{};
        std::uint8_t index = 0;
        std::uint32_t epoch = 0;
        bool armed = false;
        std::optional<Millis> waiting_since;  // for a Hello
        Millis next_try{};
    };
    struct Link {
        PeerId peer = 0;
        Card card{};
        std::vector<Path> paths;  // none once it has ended
        Millis last_heard{};
        std::optional<Millis> probed_since;
        bool listed = false;  // in waiting_
        std::string trouble;  // the last local failure, for the error message
    };

    Link& find_or_add(PeerId peer, const Card& card);
    void begin(Link& link, Path& path, std::uint32_t epoch);
    void wait(Link& link, Path& path);
    void ask_everywhere(Link& link);
    void greet(Link& link, Path& path, const ConnectionEnd* other = nullptr);
    void send(const Link& link, const Path& path, bool leaving);
    void report(const Link& link, const Path& path);
    void on_hello(const Hello& hello);
    void take_epochs(Link& link, const Hello& hello);
    void excuse(Millis absence);
    Millis attend(Link& link, Millis began);
    void on_timer(Link& link, Path& path);
    void end(Link& link, News::Kind kind, std::string why);

    const PeerId me_;
    const Millis timeout_;
    Rails& rails_;
    std::function<void(News)> publish_;
    std::deque<DatagramPort> ports_;
    Card card_{};
    std::unordered_map<PeerId, Link> links_;
    std::vector<Link*> waiting_;
    Millis due_ = Millis::max();  // when service() last asked to be called
};

}  // namespace vrdma::verbs
