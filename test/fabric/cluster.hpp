// Two nodes on the stand-in fabric.
#pragma once

#include "doubles/libibverbs/fabric.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {

using namespace std::chrono_literals;
using fabric::Link;
using fabric::Nic;

inline bool is_infiniband() {
    return fabric::usual_profile() == fabric::Profile::mlx5_infiniband;
}

/// A node's RoCE device on the network and subnet of that number.
inline Nic roce_rail(int number, int node) {
    return fabric::roce("nic" + std::to_string(number), number,
                        "10.0." + std::to_string(number) + '.' + std::to_string(node));
}

/// The same, or on InfiniBand if the profile is.
inline Nic rail(int number, int node) {
    if (!is_infiniband()) {
        return roce_rail(number, node);
    }
    Nic nic = fabric::infiniband("nic" + std::to_string(number), number, 100 * number + node);
    nic.gids = {fabric::gid(0, "fec0:0:0:" + std::to_string(number) + "::" + std::to_string(node),
                            IBV_GID_TYPE_IB)};
    return nic;
}

/// How messages name the way to that device from the other node.
inline std::string route_to(int number, int node) {
    return "nic" + std::to_string(number) + ":1 to " +
           (is_infiniband() ? "LID " + std::to_string(100 * number + node)
                            : "10.0." + std::to_string(number) + '.' + std::to_string(node));
}

class Cluster : public testing::Test {
  protected:
    Cluster() {
        fabric::reset();
        settings.ack_timeout = 10;  // a dead link shows in 30 ms
    }
    ~Cluster() override { end(); }

    /// Starts rank `a` on the first node and `b` on the second.
    Pair& start(const std::vector<Nic>& first, const std::vector<Nic>& second) {
        end();
        fabric::set_memlock(memlock);
        of_a = fabric::add_node(first);
        of_b = fabric::add_node(second);
        return pair_.emplace(settings);
    }
    /// With two equal rails, after messages and RDMA have gone both ways.
    Pair& start_two_rails() {
        Pair& pair = start({rail(0, 1), rail(1, 1)}, {rail(0, 2), rail(1, 2)});
        pair.connect();
        shares(256 * kib);
        return pair;
    }
    void end() {
        pair_.reset();
        fabric::reset();
    }

    /// Has `b` move and check a pattern, and returns the part of it that each of a's devices
    /// carried.
    std::vector<double> shares(std::size_t size, Direction direction = Direction::read,
                               Place place = Place::host) {
        std::vector<double> parts;
        for (const fabric::Device* device : of_a) {
            parts.push_back(-static_cast<double>(fabric::traffic(device).bytes));
        }
        Buffer from(place, size);
        Buffer to(place, size);
        from.fill(0, size, size);
        EXPECT_EQ(pair_->move(direction, from, to), Result::done);
        EXPECT_EQ(to.check(0, size, size), std::nullopt);
        for (std::size_t i = 0; i < parts.size(); ++i) {
            parts[i] = (parts[i] + fabric::traffic(of_a[i]).bytes) / size;
        }
        return parts;
    }
    /// Moves data until that device of a's carries about that part.
    testing::AssertionResult comes_to_carry(std::size_t device, double part) {
        return pair_->run(
            [&] { return idle_for(20ms) && std::abs(shares(256 * kib)[device] - part) < 0.05; });
    }
    testing::AssertionResult idle_for(Millis time) {
        const Millis until = now() + time;
        return pair_->run([&] { return now() > until; });
    }

    Settings settings = settings_for("verbs");
    std::size_t memlock = SIZE_MAX;
    std::vector<fabric::Device*> of_a;
    std::vector<fabric::Device*> of_b;

  private:
    std::optional<Pair> pair_;
};

/// The topic and values of the Error that `call` throws, as one text.
template <typename Call>
std::string complaint_of(Call call) {
    try {
        call();
    } catch (const Error& error) {
        std::string text = error.what();
        for (const std::string& value : error.notice().values) {
            text += " | " + value;
        }
        return text;
    }
    return "none";
}

}  // namespace vrdma::test
