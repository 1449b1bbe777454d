#include "lanes/verbs/data_path/connection_table.hpp"

#include <algorithm>

#include "lanes/verbs/data_path/endpoint.hpp"

namespace vrdma::verbs {
namespace {

// How long to wait for a device that does not report its last receive on a dead queue pair. By then
// it has surely finished.
constexpr Millis grace(1000);
// A new connection is left alone for so long, so that whoever asked for it gets to use it.
constexpr Millis least_idle_time(8);

void make_up_completions(Connection& connection, ibv_wc_status status) {
    while (!connection.in_flight.empty()) {
        ibv_wc made_up{};
        made_up.wr_id = work_id(Work::rdma, connection.completed + 1);
        made_up.status = status;
        connection.endpoint->on_completion(connection, made_up);
    }
}

}  // namespace

Connection& ConnectionTable::add(std::shared_ptr<Connection> connection,
                                 Endpoint& endpoint) noexcept {
    Connection& added = *connection;
    added.endpoint = &endpoint;
    added.last_used = now();
    added.rail.add(added.number(), added);
    live_.emplace(&added, std::move(connection));
    ++counters_.queue_pairs;
    return added;
}

void ConnectionTable::retire(Connection& connection) noexcept {
    retired_.push_back({std::move(live_.extract(&connection).mapped()), now()});
}

/// Destroying a queue pair takes its completions out of the queue, and with them the messages and
/// the shared receive buffers that they name.
bool ConnectionTable::is_drained(Retired& retired) noexcept {
    Connection& connection = *retired.connection;
    const Rail& rail = connection.rail;
    if (rail.gone) {
        connection.kill();
        make_up_completions(connection, IBV_WC_FATAL_ERR);
    }
    const bool is_quiet = connection.key.slot != RouteKey::messages
                              ? connection.in_flight.empty() || !connection.awaits_signal()
                              : connection.last_wqe_reached || now() - retired.since >= grace ||
                                    connection.has_all_receives_back();
    // While the control thread still holds a reference, it may not have killed the connection yet.
    if (!is_quiet || retired.connection.use_count() > 1 || connection.receives_in_use > 0) {
        return false;
    }
    return retired.quiet_at.emplace(retired.quiet_at.value_or(rail.times_empty)) !=
               rail.times_empty ||
           rail.gone;
}

void ConnectionTable::destroy_drained() noexcept {
    for (std::size_t i = 0; i < retired_.size();) {
        if (!is_drained(retired_[i])) {
            ++i;
            continue;
        }
        Connection& connection = *retired_[i].connection;
        make_up_completions(connection, IBV_WC_WR_FLUSH_ERR);  // of writes that asked for none
        if (connection.key.slot == RouteKey::messages) {
            connection.rail.sends_in_flight -= connection.outstanding();
        }
        connection.rail.remove(connection.number());
        connection.endpoint->forget_connection();
        --counters_.queue_pairs;
        std::swap(retired_[i], retired_.back());
        retired_.pop_back();
    }
}

void ConnectionTable::close_idle() noexcept {
    std::vector<Connection*> by_age;
    std::size_t going = retired_.size();
    for (const auto& [connection, owner] : live_) {
        going += connection->is_sealed() ? 1 : 0;
        if (!connection->is_sealed() && now() - connection->last_used >= least_idle_time) {
            by_age.push_back(connection);
        }
    }
    std::ranges::sort(by_age, {}, &Connection::last_used);
    const std::size_t wanted = (live_.size() + retired_.size() + 3) / 4;
    for (auto next = by_age.begin(); going < wanted && next != by_age.end(); ++next) {
        if ((*next)->endpoint->try_to_close(**next)) {
            ++going;
            ++counters_.idle_closes;
        }
    }
}

}  // namespace vrdma::verbs
