// What a rank knows of a window, of each peer that it shares accesses with, and of each access.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "core/clock.hpp"
#include "core/list.hpp"
#include "devices/readback.hpp"
#include "engine/faces.hpp"
#include "ompi/mca/osc/vrdma/windows/messages.hpp"
#include "ompi/mca/osc/vrdma/windows/shared_window.hpp"

namespace vrdma::windows {

enum class Error : std::uint8_t { none, range, epoch, attach, lost };

struct Partner;

/// A range of a target's addresses.
struct Extent {
    [[nodiscard]] bool overlaps(Extent other) const noexcept {
        return begin < other.end && other.begin < end;
    }
    /// Grows until it covers the other too.
    void cover(Extent other) noexcept {
        *this = {std::min(begin, other.begin), std::max(end, other.end)};
    }

    std::uint64_t begin = UINT64_MAX;
    std::uint64_t end = 0;
};

/// A put, a get or an accumulate, at its origin. It is in its partner's list of all that have not
/// ended. By its second link it is among the unsent ones, and then perhaps among the transfers.
struct Operation : Completion, Link<0>, Link<1> {
    /// What the glue must keep until the operation ends, and what it must do then.
    class Attachment {
      public:
        virtual ~Attachment() = default;
        /// Called on one of the program's threads, with no lock held.
        virtual void finish(Error error) noexcept = 0;
    };

    // The caller fills in this group.
    Payload origin;  // what goes to the target, if anything
    Payload result;  // where the old bytes go, if anywhere
    std::size_t size = 0;
    std::int64_t displacement = 0;  // in the target's units
    /// The target's bytes lie within these bounds, counted from there. Without a layout they are
    /// side by side from the lower.
    std::int64_t low = 0;
    std::int64_t high = 0;
    const Layout* layout = nullptr;
    std::uint8_t effect = effect::none;
    std::uint16_t type = 0;
    FloatMode mode = FloatMode::standard;
    std::size_t element = 0;               // its size if the operation is atomic, and otherwise 0
    std::array<std::byte, 32> operands{};  // for a compare-and-swap's `origin` to point to
    std::unique_ptr<Attachment> attachment;

    Partner* partner = nullptr;
    std::uint64_t number = 0;      // in the order of starting
    std::uint64_t address = 0;     // the displacement, as an address of the target's
    std::optional<Handle> handle;  // of the target's memory, if transfers may carry the operation
    std::size_t sent = 0;
    unsigned holds = 0;  // by messages, copies and transfers that are under way
    Error error = Error::none;
    Memory* memory = nullptr;  // of a direct transfer
    Readback readback;         // of a device's `origin`

    [[nodiscard]] Extent extent() const noexcept { return {address + low, address + high}; }
    [[nodiscard]] bool writes() const noexcept { return effect != effect::none; }
};

struct Window;

/// A window's state for one peer. It is made when either first touches the other.
/// It is in one list while it has messages to send, and in another while it may need a flush.
struct Partner : Link<0>, Link<1> {
    /// A Reply that is due.
    struct Awaited {
        Operation* operation;  // null if none needs it to end
        std::size_t offset;
        std::size_t size;
        std::size_t cost;  // of the messages that it answers
    };

    Partner(Window& its_window, Peer& its_peer) : window(its_window), peer(its_peer) {}

    [[nodiscard]] std::size_t replies_due() const noexcept { return awaited.size() - answered; }
    [[nodiscard]] std::size_t next_reply_size() const noexcept {
        return replies_due() > 0 ? sizeof(Reply) + awaited[answered].size : 0;
    }
    /// Whether a flush would have nothing to wait for or to report.
    [[nodiscard]] bool is_flushed() const noexcept {
        return operations.empty() && !needs_receipt && replies_due() == 0 && error == Error::none;
    }

    Window& window;
    Peer& peer;
    std::uint64_t& accesses = peer.lane.counters.one_sided;  // of all windows on its lane
    // These two are set if the window's locks lie in shared memory.
    SharedWindow::Control* control = nullptr;  // the peer's
    LockKind* held = nullptr;                  // how this rank holds the peer's lock

    // This rank's state as the origin of accesses to the peer.
    std::optional<Location> location;  // in a dynamic window, the answer to the last question
    bool is_locating = false;
    List<Operation, 0> operations;
    List<Operation, 1> unsent;
    std::size_t unsent_count = 0;
    List<Operation, 1> transfers;
    Extent transfers_read;  // by those, since there were last none
    Extent transfers_written;
    bool has_long_transfer = false;  // since then too
    Extent unconfirmed;              // covers the messages that the peer may have yet to carry out
    std::vector<Awaited> awaited;
    std::size_t answered = 0;    // how many of those
    std::size_t unasked = 0;     // the cost of the messages since the last that asked for a Reply
    std::size_t unanswered = 0;  // that of all which none has answered
    bool needs_receipt = false;  // the last message has asked for no Reply
    std::uint64_t replies = 0;   // that have come
    /// If the last flush came after one access, the next access asks for its receipt by itself.
    unsigned since_flush = 0;
    bool flushes_each = false;
    Error error = Error::none;       // for the next call that completes operations
    LockKind lock = LockKind::none;  // that the program has taken
    bool has_asked_for_lock = false;
    bool has_lock = false;
    bool is_started = false;  // it is in the group of MPI_Win_start
    unsigned posts = 0;       // that it has made and no start has used up

    // This rank's state as the target of the peer's accesses.
    LockKind own_holds = LockKind::none;
    LockKind* holds = &own_holds;  // or its place in shared memory
    LockKind wants = LockKind::none;
    bool outstays = false;  // it still held the lock when readers could be held back no longer
    bool was_refused = false;
    unsigned completes = 0;   // that no wait has used up
    bool is_exposed = false;  // it is in the group of MPI_Win_post

    // For the report, and for noticing its loss.
    unsigned waiters = 0;
    const char* awaited_step = nullptr;
    std::uint32_t first_seen = 0;
};

/// Memory that a window exposes.
struct Region {
    Payload payload;
    /// It is registered when a peer first asks for it: for this node, and for the verbs lane.
    std::array<Memory*, 2> registrations{};
};

/// What a window needs of MPI.
class Host {
  public:
    /// Null if no lane reaches that rank. It is called with no lock held.
    virtual Peer* find_peer(int rank) noexcept = 0;
    /// Applies a reduction to packed elements at any alignment. False if it is none that can be
    /// applied to them. It may be called on the background thread.
    virtual bool reduce(std::uint8_t effect, std::uint16_t type, Bytes in,
                        std::byte* in_out) noexcept = 0;
    /// The same reduction in the terms of the GPU's kernel. Empty if the kernel lacks it.
    virtual std::optional<cuda_reg::Reduction> device_reduction(std::uint8_t /*effect*/,
                                                                std::uint16_t /*type*/) noexcept {
        return std::nullopt;
    }
    [[nodiscard]] virtual std::string name() const = 0;

  protected:
    ~Host() = default;
};

struct Window {
    /// An access that waits for those before it, because a device's memory is reached by copies.
    struct Job {
        Partner* from;
        std::vector<std::byte> message;
        Layout layout{};
        Payload target{};
        std::vector<std::byte> old_data{};
    };

    /// The ranks that MPI_Win_start or MPI_Win_post has named.
    struct Group {
        bool is_open = false;
        std::vector<Partner*> members;
    };

    /// The wait of the first rank in the queue that wants the lock exclusively.
    struct Writer {
        static constexpr Millis least_patience{10};

        Millis patience = least_patience;
        std::optional<Millis> deadline;  // until which readers are held back
        std::size_t outstayers = 0;
        std::uint64_t rounds = 0;  // in which holders have outstayed the deadline
    };

    Window(Host& its_host, std::uint64_t its_id, int its_rank, bool dynamic, std::size_t its_unit)
        : host(its_host), id(its_id), my_rank(its_rank), is_dynamic(dynamic), unit(its_unit) {}

    Partner& partner_for(Peer& peer) {
        if (last_partner == nullptr || &last_partner->peer != &peer) {
            last_partner = &partners.try_emplace(&peer, *this, peer).first->second;
        }
        return *last_partner;
    }
    /// Null if the program has not named that rank before.
    Partner* known_partner(int rank) noexcept {
        if (static_cast<std::size_t>(rank) < by_rank.size()) {
            return by_rank[rank];
        }
        if (last_rank.first != rank) {
            const auto known = ranks.find(rank);
            if (known == ranks.end()) {
                return nullptr;
            }
            last_rank = *known;
        }
        return last_rank.second;
    }

    /// A fence opens an epoch only if an access follows it.
    [[nodiscard]] bool has_active_epoch() const noexcept {
        return started.is_open || (is_fenced && has_used_fence);
    }
    /// Whether MPI_Win_lock may name that rank now.
    [[nodiscard]] bool may_lock(const Partner& owner) const noexcept {
        return !has_active_epoch() && !locks_all && owner.lock == LockKind::none;
    }
    void open_lock_epoch(Partner& owner, LockKind kind) noexcept {
        is_fenced = false;
        ++locks;
        owner.lock = kind;
    }
    void close_lock_epoch(Partner& owner) noexcept {
        --locks;
        owner.lock = LockKind::none;
    }

    Host& host;
    const std::uint64_t id;
    const int my_rank;
    const bool is_dynamic;
    const std::size_t unit;
    /// Every rank's partner, if the locks lie in shared memory. Otherwise it is empty.
    std::vector<Partner*> by_rank;
    bool is_mapped = false;                   // the data lies there too
    std::map<std::uint64_t, Region> regions;  // by their start
    std::unordered_map<Peer*, Partner> partners;
    std::unordered_map<int, Partner*> ranks;  // those that the program has named
    Partner* last_partner = nullptr;
    std::pair<int, Partner*> last_rank{-1, nullptr};
    List<Partner, 1> touched;  // those that may not be flushed

    // The epochs in which this rank accesses others.
    bool is_fenced = false;
    bool has_used_fence = false;
    bool locks_all = false;
    bool skips_locks = false;  // of MPI_Win_lock_all, as the program has said that none is needed
    std::vector<Partner*> locked_by_all;  // whose locks MPI_Win_lock_all has come to need
    std::size_t locks = 0;
    Group started;
    // The epochs in which others access this rank.
    Group exposed;
    LockState own_lock;
    LockState* lock = &own_lock;  // or its place in shared memory
    std::deque<Partner*> lock_queue;
    Writer writer;
    std::deque<Job> jobs;
    bool is_job_running = false;

    /// A collective call that this rank is in, for the report.
    const char* collective_step = nullptr;
    std::uint32_t first_seen = 0;
};

/// Whether the `span` bytes that start at `address` lie within the location.
[[gnu::always_inline]] inline bool holds(const Location& location, std::uint64_t address,
                                         std::uint64_t span) noexcept {
    const std::uint64_t offset = address - location.base;
    return offset <= location.size && span <= location.size - offset;
}

/// Sets `address` to that of a displacement in a window that is not dynamic. Returns whether the
/// window holds the `span` bytes that start `low` bytes from there.
[[gnu::always_inline]] inline bool find_address(const Location& location, std::int64_t displacement,
                                                std::int64_t low, std::uint64_t span,
                                                std::uint64_t& address) noexcept {
    std::int64_t start = 0;
    if (__builtin_mul_overflow(displacement, static_cast<std::int64_t>(location.unit), &start))
        [[unlikely]] {
        return false;
    }
    address = location.base + start;
    return holds(location, address + low, span);
}

[[gnu::noinline]] inline void trace(ProtocolFace transport, const Peer& peer, const char* verb,
                                    Tag tag, const char* preposition) noexcept {
    transport.services().listener.trace(peer, std::string(verb) + name_of(tag) + preposition);
}

/// Sends one of the messages, through a copy if there is no room.
template <WireFormat Message>
void tell(ProtocolFace transport, Peer& peer, Tag tag, const Message& message,
          const Payload& data = {}) noexcept {
    if (transport.services().settings.trace) [[unlikely]] {
        trace(transport, peer, "sends ", tag, " to");
    }
    // A reply is awaited, so its reader needs no waking.
    if (tag != tag::reply || data.layout != nullptr ||
        !peer.try_send(tag, encode(message), {data.base, data.size})) {
        transport.outbox().post(peer, tag, encode(message), data);
    }
}

}  // namespace vrdma::windows
