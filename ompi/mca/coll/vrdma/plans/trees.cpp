#include "ompi/mca/coll/vrdma/plans/trees.hpp"

#include <bit>

namespace vrdma::coll {
namespace {

/// A rank's place in a binomial tree. Counted from the root, a rank's parent has its number less
/// the lowest bit, and its children have its number plus each smaller power of two.
struct Branch {
    Branch(const Team& team, int root)
        : number(team.wrap(team.me - root)),
          reach(number != 0 ? number & -number
                            : static_cast<int>(std::bit_ceil(team.ranks.size()))),
          limit(std::min(reach, team.size() - number)) {}

    int number;
    int reach;  // the distance to its parent
    int limit;  // its children are nearer than this
};

/// Gives `to` the reduction of `mine` with a message from that rank, by way of `spare` if needed.
void absorb(Plan& plan, int from, Place mine, Place to, Place spare, std::size_t size) {
    plan.receive(from, mine == to ? spare : to, size);
    plan.wait();
    plan.reduce(to, mine == to ? spare : mine, size);
}

}  // namespace

void bcast_by_tree(Plan& plan, const Team& team, int root, Place data, std::size_t size) {
    const Branch branch(team, root);
    if (branch.number != 0) {
        plan.receive(team[team.me - branch.reach], data, size);
        plan.wait();
    }
    for (int distance = branch.reach / 2; distance > 0; distance /= 2) {
        if (distance < branch.limit) {
            plan.send(team[team.me + distance], data, size);
        }
    }
    plan.wait();
}

void reduce_by_tree(Plan& plan, const Team& team, int root, Place in, Place out, std::size_t size,
                    std::size_t element) {
    const Branch branch(team, root);
    const Plan::Scope scope(plan);
    const auto [usual, fine] = team.pieces;
    const std::size_t piece = std::min(size, plan.piece(size <= usual ? fine : usual, element));
    const Place spare = plan.reserve(branch.limit > 1 ? piece : 0);
    const Place partial = plan.reserve(branch.limit > 1 && branch.number != 0 ? piece : 0);
    std::size_t done = 0;
    do {
        const std::size_t length = std::min(piece, size - done);
        const Place to = branch.number == 0 ? out + done : partial;
        Place mine = in + done;
        for (int distance = 1; distance < branch.limit; distance *= 2) {
            absorb(plan, team[team.me + distance], mine, to, spare, length);
            mine = to;
        }
        if (branch.number == 0) {
            plan.copy(to, mine, length);
        } else {
            plan.send(team[team.me - branch.reach], mine, length);
            plan.wait();
        }
        done += length;
    } while (done < size);
}

/// In each round, ranks whose indices differ in one bit swap what they have so far. Both combine
/// the two in the same order, as an operation such as the maximum of 0.0 and -0.0 would otherwise
/// give them different bits.
///
/// That needs a power of two. So the first few ranks form pairs, of which the even one hands its
/// data to the odd one, and waits for the result.
void allreduce_by_doubling(Plan& plan, const Team& team, Place in, Place out, std::size_t size) {
    const int players = static_cast<int>(std::bit_floor(team.ranks.size()));
    const int pairs = team.size() - players;
    const bool is_paired = team.me < 2 * pairs;
    if (is_paired && team.me % 2 == 0) {
        plan.send(team[team.me + 1], in, size);
        plan.wait();
        plan.receive(team[team.me + 1], out, size);
        plan.wait();
        return;
    }
    const Plan::Scope scope(plan);
    const Place spare = plan.reserve(size);
    Place mine = in;
    if (is_paired) {
        absorb(plan, team[team.me - 1], mine, out, spare, size);
        mine = out;
    }
    const int me = is_paired ? team.me / 2 : team.me - pairs;
    for (int bit = 1; bit < players; bit *= 2) {
        const int other = me ^ bit;
        const int partner = team[other < pairs ? 2 * other + 1 : other + pairs];
        plan.send(partner, mine, size);
        if (other < me && mine == in) {
            plan.copy(out, in, size);
            mine = out;
        }
        const Place theirs = mine == out ? spare : out;
        plan.receive(partner, theirs, size);
        plan.wait();
        const Place higher = other < me ? mine : theirs;
        plan.reduce(higher, other < me ? theirs : mine, size);
        mine = higher;
    }
    plan.copy(out, mine, size);
    if (is_paired) {
        plan.send(team[team.me - 1], out, size);
        plan.wait();
    }
}

}  // namespace vrdma::coll
