#include "ompi/mca/coll/vrdma/plans/trees.hpp"

#include <array>
#include <bit>
#include <cassert>
#include <deque>

namespace vrdma::coll {
namespace {

// A rank in a pipeline has receives posted for this many pieces.
constexpr std::size_t pieces_ahead = 4;

}  // namespace

/// Ranks are numbered backward from the root. A rank's parent has its number less the lowest digit
/// that is not 0, and its children have its number with one of the lower digits set.
void Branch::add_tree(const Team& team, int radix) {
    assert(is_root());
    const int number = team.wrap(team.root - team.me);
    for (int unit = 1; unit < team.size(); unit *= radix) {
        if (const int digit = number / unit % radix; digit != 0) {
            parent = team[team.me + digit * unit];
            return;
        }
        for (int digit = 1; digit < radix && number + digit * unit < team.size(); ++digit) {
            children.push_back(team[team.me - digit * unit]);
        }
    }
}

void Branch::add_trees(std::span<const Team> teams, int radix) {
    for (const Team& team : teams) {
        add_tree(team, radix);
    }
}

/// A chain has each rank send the data once, but takes a step for each rank to fill. A binary tree
/// has them send it twice.
void Branch::add_pipeline(const Team& team, std::size_t pieces) {
    assert(is_root());
    const int degree = team.ranks.size() <= pieces ? 1 : 2;
    const int number = team.wrap(team.me - team.root);
    parent = number > 0 ? team[team.root + (number - 1) / degree] : -1;
    for (int child = degree * number + 1; child <= degree * (number + 1) && child < team.size();
         ++child) {
        children.push_back(team[team.root + child]);
    }
}

void bcast_down(Plan& plan, const Branch& branch, Place data, std::size_t size, std::size_t piece) {
    const std::vector<int> farthest_first(branch.children.rbegin(), branch.children.rend());
    const std::size_t pieces = size == 0 ? 1 : (size - 1) / piece + 1;
    const auto size_of = [&](std::size_t number) { return std::min(piece, size - number * piece); };
    std::deque<std::size_t> marks;
    for (std::size_t next = 0, posted = 0; next < pieces; ++next) {
        for (; posted < std::min(next + pieces_ahead, pieces); ++posted) {
            if (!branch.is_root()) {
                plan.receive(branch.parent, data + posted * piece, size_of(posted));
            }
            marks.push_back(plan.mark());
        }
        if (!branch.is_root() || next >= pieces_ahead) {
            plan.wait(marks.front());
        }
        marks.pop_front();
        plan.send(farthest_first, data + next * piece, size_of(next));
    }
    plan.wait();
}

void reduce_up(Plan& plan, const Branch& branch, Place in, Place out, std::size_t size,
               std::size_t piece) {
    const Plan::Scope scope(plan);
    const bool is_inner = !branch.is_root() && !branch.children.empty();
    const Place partial = plan.reserve(is_inner ? std::min(piece, size) : 0);
    std::size_t done = 0;
    do {
        const std::size_t length = std::min(piece, size - done);
        const Place sum = branch.is_root() ? out + done : is_inner ? partial : in + done;
        plan.copy(sum, in + done, length);
        for (const int child : branch.children) {
            plan.absorb(child, sum, length);
        }
        if (!branch.is_root()) {
            plan.send(branch.parent, sum, length);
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
        plan.copy(out, in, size);
        plan.absorb(team[team.me - 1], out, size);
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

/// All receives start before the wait, because this rank's own sends may need those of its peers.
void allreduce_directly(Plan& plan, const Team& team, Place in, Place out, std::size_t size) {
    const Plan::Scope scope(plan);
    std::vector<int> others = team.ranks;
    others.erase(others.begin() + team.me);
    plan.send(others, in, size);
    std::vector<Place> places;
    for (int index = 0; index < team.size(); ++index) {
        const Place place = places.emplace_back(plan.reserve(size));
        index == team.me ? plan.copy(place, in, size) : plan.receive(team[index], place, size);
    }
    plan.wait();
    for (int index = team.size() - 2; index >= 0; --index) {
        plan.reduce(places.back(), places[index], size);
    }
    plan.copy(out, places.back(), size);
}

void Scan::by_doubling(Plan& plan, Place in, Place out, std::size_t size) const {
    const Plan::Scope scope(plan);
    const Place spare = plan.reserve(size);
    Place mine = in;
    for (int distance = 1; distance < end - first; distance *= 2) {
        const bool sends = me + distance < end;
        if (sends) {
            plan.send(me + distance, mine, size);
        }
        plan.copy(out, mine, size);
        const bool is_being_sent = sends && mine == out;
        mine = out;
        if (me - distance >= first && is_being_sent) {
            plan.receive(me - distance, spare, size);
            plan.wait();
            plan.reduce(out, spare, size);
        } else if (me - distance >= first) {
            plan.absorb(me - distance, out, size);
        }
    }
    plan.copy(out, mine, size);
    plan.wait();
}

/// A rank's result is what it receives, and it passes that on with its own data added.
void Scan::by_exclusive_chain(Plan& plan, Place in, Place out, std::size_t size,
                              std::size_t piece) const {
    const Plan::Scope scope(plan);
    const bool is_inner = me > first && me + 1 < end;
    const std::size_t room = is_inner ? std::min(piece, size) : 0;
    const std::array sums{plan.reserve(room), plan.reserve(piece < size ? room : 0)};
    for (std::size_t done = 0; done < size; done += piece) {
        const std::size_t length = std::min(piece, size - done);
        const Place sum = is_inner ? sums.at(done / piece % 2) : in + done;
        plan.copy(sum, in + done, length);
        if (me > first) {
            plan.receive(me - 1, out + done, length);
        }
        plan.wait();
        plan.reduce(sum, out + done, is_inner ? length : 0);
        if (me + 1 < end) {
            plan.send(me + 1, sum, length);
        }
    }
    plan.wait();
}

void Scan::by_chain(Plan& plan, Place in, Place out, std::size_t size, std::size_t piece) const {
    for (std::size_t done = 0; done < size; done += piece) {
        const std::size_t length = std::min(piece, size - done);
        const std::size_t before = plan.mark();
        if (me > first) {
            plan.copy(out + done, in + done, length);
            plan.absorb(me - 1, out + done, length);
        }
        if (me + 1 < end) {
            plan.send(me + 1, (me > first ? out : in) + done, length);
        }
        plan.copy(out + done, in + done, me == first ? length : 0);
        plan.wait(before);
    }
    plan.wait();
}

}  // namespace vrdma::coll
