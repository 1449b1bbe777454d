// A communicator, as far as matching needs it.
#pragma once

#include <cassert>
#include <vector>

#include "matching/queues.hpp"

namespace vrdma::matching {

/// The endpoints of those ranks of a communicator that this one has named: an open hash table.
class RankMap {
  public:
    RankMap() = default;
    RankMap(const RankMap&) = delete;
    RankMap& operator=(const RankMap&) = delete;

    [[nodiscard]] Endpoint* find(int rank) const noexcept {
        return slots_[place_of(rank)].endpoint;
    }

    void add(int rank, Endpoint& endpoint) {
        assert(rank >= 0 && find(rank) == nullptr);
        if (2 * ++count_ > mask_) {
            const std::vector<Slot> old =
                std::exchange(storage_, std::vector<Slot>(4 * (mask_ + 1)));
            slots_ = storage_.data();
            mask_ = storage_.size() - 1;
            for (const Slot& slot : old) {
                if (slot.endpoint != nullptr) {
                    storage_[place_of(slot.rank)] = slot;
                }
            }
        }
        storage_[place_of(rank)] = {rank, &endpoint};
    }

    template <typename Visit>
    void for_each(Visit visit) const {
        for (const Slot& slot : storage_) {
            if (slot.endpoint != nullptr) {
                visit(*slot.endpoint);
            }
        }
    }
    void clear() noexcept {
        std::ranges::fill(storage_, vacant);
        count_ = 0;
    }

  private:
    struct Slot {
        int rank;
        Endpoint* endpoint;
    };
    static constexpr Slot vacant{};

    /// Where the rank is, or else the vacant slot where it would go.
    [[nodiscard]] std::size_t place_of(int rank) const noexcept {
        // The multiplication spreads out ranks that differ by powers of two, as neighbours in a
        // grid or a tree do.
        std::size_t place = static_cast<std::uint64_t>(rank) * 0x9e3779b97f4a7c15U >> 40U & mask_;
        while (slots_[place].rank != rank && slots_[place].endpoint != nullptr) {
            place = (place + 1) & mask_;
        }
        return place;
    }

    const Slot* slots_ = &vacant;
    std::size_t mask_ = 0;
    std::size_t count_ = 0;
    std::vector<Slot> storage_;
};

/// What the matching layer asks of a communicator. The ranks of an intercommunicator are those of
/// the other side, and this side's are numbered on from them.
class Group {
  public:
    [[nodiscard]] virtual int size() const noexcept = 0;
    [[nodiscard]] virtual PeerId peer_id(int rank) const noexcept = 0;
    /// For the report.
    [[nodiscard]] virtual std::string name() const = 0;
    /// Null if no lane reaches it. Called with no lock held.
    virtual Peer* find_peer(int rank) noexcept = 0;
    /// Whether the program gets this communicator's errors, where by default they end the job.
    [[nodiscard]] virtual bool returns_errors() const noexcept = 0;
    /// The same on all of its ranks. See Revoke.
    [[nodiscard]] virtual std::uint32_t epoch() const noexcept = 0;
    virtual void mark_revoked() noexcept = 0;
    virtual ~Group() = default;
};

/// What coll/vrdma keeps for a communicator. The tags of its messages say which call they belong
/// to, so those of ranks that make different calls never match, and are left for this to find.
class Collectives {
  public:
    /// Empty unless a peer's tag shows that it has made another call than this rank did in the same
    /// place. Otherwise it has the names of this rank's call and of the peer's. If the tag
    /// `has_data`, it is that of a message which no receive has taken.
    [[nodiscard]] virtual std::optional<std::array<std::string, 2>> disagreement(
        MatchTag tag, bool has_data) const = 0;
    virtual ~Collectives() = default;
};

/// Guesses the size of a receive's message. Many programs post room for their longest message, and
/// then send far less.
class SizeGuess {
  public:
    [[nodiscard, gnu::always_inline]] std::size_t for_room(std::size_t room) const noexcept {
        return room == room_ ? size_ : room;
    }
    /// A receive with so much room has been given so many bytes.
    [[gnu::always_inline]] void note(std::size_t room, std::size_t size) noexcept {
        if (size < room || room == room_) {
            room_ = room;
            size_ = size;
        }
    }

  private:
    std::size_t room_ = 0;  // of the last receive that was not filled
    std::size_t size_ = 0;  // that the last receive with that room was given
};

/// The matching state of a communicator. It is made when this rank opens the communicator, or when
/// a message for it arrives, whichever is first.
struct Context {
    /// The id in the messages that we send: our index for the communicator, perhaps with
    /// Alias::flag.
    std::uint32_t id = 0;
    int my_rank = 0;
    /// Once it is revoked these two stay empty, so that no call takes a fast path.
    RankMap destinations;  // those that have been sent any Alias that they need
    RankMap sources;
    bool revoked = false;
    cuda_reg::StreamName stream = 0;  // which its device buffers follow
    PostedQueue posted;
    UnexpectedQueue unexpected;
    SizeGuess likely_size;
    std::unique_ptr<Group> group;              // null until it is opened
    GlobalName name{};                         // only if it has an alias
    std::unique_ptr<Collectives> collectives;  // null until the first of ours
    std::shared_ptr<void> timing;  // what the PML keeps to time its collectives, if it does
    /// The tag of a collective's receive that was posted at the last audit, and for how many audits
    /// it has been.
    std::pair<MatchTag, unsigned> awaited{};

    [[nodiscard]] bool has_alias() const noexcept { return (id & Alias::flag) != 0; }
};

}  // namespace vrdma::matching
