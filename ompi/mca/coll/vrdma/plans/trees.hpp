// The patterns in which data passes whole, or piece by piece, from rank to rank: trees, chains and
// doubling. A rank talks to few others in them.
//
// A pattern adds its steps to a plan, and ends when all of its messages have. `in` may be the same
// place as `out`.
#pragma once

#include "ompi/mca/coll/vrdma/plans/plan.hpp"
#include "ompi/mca/coll/vrdma/plans/topology.hpp"

namespace vrdma::coll {

/// A rank's place in a tree. It is built team by team, from the leaves up, for as long as this rank
/// is the root of the last.
struct Branch {
    /// Adds a tree in which each step joins `radix` subtrees. If the root is the team's last rank,
    /// a reduction up this tree keeps the order of the team.
    void add_tree(const Team& team, int radix);
    void add_trees(std::span<const Team> teams, int radix);
    /// Adds a tree for so many pieces in a row, in which no rank has more than two children.
    void add_pipeline(const Team& team, std::size_t pieces);

    [[nodiscard]] bool is_root() const noexcept { return parent < 0; }

    int parent = -1;
    std::vector<int> children;  // the nearest first
};

/// A rank passes each piece on while the next few are on their way to it.
void bcast_down(Plan& plan, const Branch& branch, Place data, std::size_t size, std::size_t piece);

/// `out` is used only at the root.
void reduce_up(Plan& plan, const Branch& branch, Place in, Place out, std::size_t size,
               std::size_t piece);

/// The two allreduces keep the order of the team, and with a size of 0 they are barriers. In the
/// second, each rank sends to all others.
void allreduce_by_doubling(Plan& plan, const Team& team, Place in, Place out, std::size_t size);
void allreduce_directly(Plan& plan, const Team& team, Place in, Place out, std::size_t size);

/// An inclusive scan among the ranks from `first` up to `end`, of which `me` is one. A chain takes
/// a round for each rank, but sends the data only once.
struct Scan {
    int first;
    int me;
    int end;

    void by_doubling(Plan& plan, Place in, Place out, std::size_t size) const;
    void by_chain(Plan& plan, Place in, Place out, std::size_t size, std::size_t piece) const;
    /// The same for an exclusive scan.
    void by_exclusive_chain(Plan& plan, Place in, Place out, std::size_t size,
                            std::size_t piece) const;
};

}  // namespace vrdma::coll
