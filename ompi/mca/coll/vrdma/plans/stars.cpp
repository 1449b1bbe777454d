#include "ompi/mca/coll/vrdma/plans/stars.hpp"

#include "ompi/mca/coll/vrdma/plans/trees.hpp"

namespace vrdma::coll {
namespace {

// Up to this many ranks, one round gains more than its further messages cost.
constexpr int most_in_one_round = 5;

/// Reduces the data of all ranks in the order of the team, which gives the same bits on any rank.
/// All receives start before the wait, because this rank's own sends may need those of its peers.
void gather_and_reduce(Plan& plan, const Team& team, Place in, Place out, std::size_t size) {
    const Plan::Scope scope(plan);
    std::vector<Place> places;
    for (int index = 0; index < team.size(); ++index) {
        const Place place = places.emplace_back(plan.reserve(size));
        index == team.me ? plan.copy(place, in, size) : plan.receive(team[index], place, size);
    }
    plan.wait();
    for (const Place place : std::span(places).subspan(1)) {
        plan.reduce(places.front(), place, size);
    }
    plan.copy(out, places.front(), size);
}

void send_to_all(Plan& plan, const Team& team, Place data, std::size_t size) {
    for (int distance = 1; distance < team.size(); ++distance) {
        plan.send(team[team.me + distance], data, size);
    }
}

void bcast_directly(Plan& plan, const Team& team, int root, Place data, std::size_t size) {
    team.me == root ? send_to_all(plan, team, data, size) : plan.receive(team[root], data, size);
    plan.wait();
}

}  // namespace

/// Short data needs no answer, so a tree keeps no rank waiting for long, and opens fewer rings.
void bcast_in_crowd(Plan& plan, const Team& team, int root, Place data, std::size_t size) {
    const bool suits_tree = size <= team.pieces.fine && team.size() > most_in_one_round;
    (suits_tree ? bcast_by_tree : bcast_directly)(plan, team, root, data, size);
}

void allreduce_in_crowd(Plan& plan, const Team& team, Place in, Place out, std::size_t size) {
    if (team.size() <= most_in_one_round) {
        send_to_all(plan, team, in, size);
        gather_and_reduce(plan, team, in, out, size);
        return;
    }
    if (team.me == 0) {
        gather_and_reduce(plan, team, in, out, size);
    } else {
        plan.send(team[0], in, size);
        plan.wait();
    }
    bcast_directly(plan, team, 0, out, size);
}

void allgather_directly(Plan& plan, const Team& team, const Partition& blocks, Place data,
                        Place own) {
    const std::size_t own_size = blocks.size_of(team.me);
    if (own_size > 0) {
        send_to_all(plan, team, own, own_size);
    }
    plan.copy_meanwhile(data + blocks.start_of(team.me), own, own_size, [&] {
        for (int distance = 1; distance < team.size(); ++distance) {
            if (const int from = team.wrap(team.me - distance); blocks.size_of(from) > 0) {
                plan.receive(team[from], data + blocks.start_of(from), blocks.size_of(from));
            }
        }
    });
    plan.join();
}

}  // namespace vrdma::coll
