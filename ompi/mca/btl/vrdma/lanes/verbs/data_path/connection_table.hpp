// Owns the connections that the data path knows of, and destroys the dead ones once that is safe.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "lanes/verbs/connections/connection.hpp"

namespace vrdma::verbs {

class ConnectionTable {
  public:
    explicit ConnectionTable(Counters& counters) : counters_(counters) {}
    ConnectionTable(const ConnectionTable&) = delete;
    ConnectionTable& operator=(const ConnectionTable&) = delete;
    ~ConnectionTable() { counters_.queue_pairs = 0; }

    /// Adds a connection, so that its rail's completions find it.
    Connection& add(std::shared_ptr<Connection> connection, Endpoint& endpoint) noexcept;
    /// Takes out a connection that is dead, or about to be.
    void retire(Connection& connection) noexcept;
    /// Destroys the retired connections of which no completion is left to take.
    void destroy_drained() noexcept;
    /// Closes up to a quarter of the connections, of those that have been idle longest.
    void close_idle() noexcept;

    [[nodiscard]] bool empty() const noexcept { return live_.empty() && retired_.empty(); }
    [[nodiscard]] bool has_retired() const noexcept { return !retired_.empty(); }

  private:
    struct Retired {
        std::shared_ptr<Connection> connection;
        Millis since;
        /// The value of its rail's times_empty when the device had written the connection's last
        /// completion.
        std::optional<std::uint64_t> quiet_at{};
    };

    static bool is_drained(Retired& retired) noexcept;

    Counters& counters_;
    std::unordered_map<Connection*, std::shared_ptr<Connection>> live_;
    std::vector<Retired> retired_;
};

}  // namespace vrdma::verbs
