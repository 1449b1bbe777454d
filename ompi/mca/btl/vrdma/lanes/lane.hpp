// What a lane is: ordered messages to a peer, direct copies where it can, and bounce buffers for
// where it cannot. The backlog and the pipeline are written once, against this.
#pragma once

#include <optional>

#include "core/alarm.hpp"
#include "core/bell.hpp"
#include "core/copy.hpp"
#include "core/counters.hpp"
#include "core/notice.hpp"
#include "core/queue.hpp"
#include "core/settings.hpp"
#include "core/wire.hpp"
#include "datatypes/payload.hpp"
#include "lanes/port.hpp"
#include "memory/arena.hpp"

namespace vrdma {

class Lane;
struct Fragment;

/// Another process, as one lane sees it. It lives as long as the lane.
struct Peer {
    Peer(Lane& its_lane, PeerId its_id) : lane(its_lane), id(its_id) {}
    Peer(const Peer&) = delete;
    Peer& operator=(const Peer&) = delete;

    /// Counts a message that has gone to it.
    void count_message(std::size_t size) noexcept;
    /// How much data each message should carry behind such a head, of a stream that has so much in
    /// all. Within a node, the reader copies one piece out while the next is being written.
    [[nodiscard]] std::size_t piece_size(std::size_t head, std::size_t total) const noexcept;
    /// Sends a message of up to Port::longest bytes with no call, if the port can.
    [[gnu::always_inline]] bool try_send(Tag tag, Bytes head, Bytes body) noexcept {
        const bool has_gone = backlog.empty() && port.try_send(tag, head, body);
        if (has_gone) {
            count_message(head.size() + body.size());
        }
        return has_gone;
    }

    Lane& lane;
    const PeerId id;
    Queue<Fragment> backlog;
    Port port;                     // closed once the peer is lost
    std::uint64_t bytes_to = 0;    // in messages, and written by us
    std::uint64_t bytes_from = 0;  // read by us
    void* endpoint = nullptr;      // what the Protocol keeps about it
    /// The same process on a lane whose device runs atomic operations, or null.
    Peer* for_atomics = nullptr;
    static constexpr std::uint32_t least_message = 256;  // the size that every rank accepts
    std::uint32_t max_message = least_message;           // the largest that both ranks accept
    bool has_spoken = false;                             // since this rank last probed its peers
    bool is_chosen = false;  // this is the lane for that process's messages
    /// No more messages go to this peer or come from it. All that it had sent has been delivered.
    bool lost = false;
    /// The peer has finalized MPI, or may have. Its loss is then no error until a request needs it.
    bool left = false;
};

enum class Direction : std::uint8_t { read, write, atomic };

enum class Result : std::uint8_t {
    pending,
    done,
    needs_staging,  // the direct way turned out to be closed, so go through the owner
    failed,
};

/// A direct copy between our memory and a peer's, or an atomic operation on a word of the
/// peer's, whose old value goes to `local`.
struct Copy {
    Direction direction = Direction::read;
    std::byte* local = nullptr;
    const cuda_reg::Pin* pin = nullptr;  // covers `local`, if the lane needs keys
    std::uint64_t remote = 0;
    Handle handle{};  // covers `remote`
    std::size_t size = 0;
    Atomic atomic{};
    bool on_device = false;       // `local` is, so the CPU cannot read it
    bool chunk = false;           // one of several that make up a transfer
    bool peers_are_busy = false;  // reading our buffers, so shm offers them no half of it
    RailSet far_rails = 0;        // those too far from a `local` that is device memory

    // For a lane that cuts the copy into pieces: how many bytes are still in flight, and the worst
    // result of any piece so far.
    std::size_t bytes_outstanding = 0;
    RailSet barred_rails = 0;  // the far ones, and those for which `pin` has no key
    Result worst_result = Result::done;

    Result result = Result::pending;
    Queue<Copy>* report_to = nullptr;  // null if the starter watches `result`
    Copy* next = nullptr;

    void finish(Result outcome) noexcept {
        result = outcome;
        if (report_to != nullptr) {
            report_to->push(*this);
        }
    }
};

/// Whether a message may wait for others to share a packet with, until Lane::end_bursts().
enum class Haste : std::uint8_t {
    at_once,
    nonblocking,  // if it is one of many in a row
    queued,       // others are right behind it
};

/// The interface through which a lane reports events.
class Listener {
  public:
    /// `message` is valid during the call. This is the one call that can re-enter the transport,
    /// on this thread or another, so a lane's state must be whole when it makes it.
    virtual void receive(Peer& from, Tag tag, Bytes message) noexcept = 0;
    /// Whether a peer may have us write to this host memory.
    virtual bool is_writable(std::uint64_t address, std::size_t size) noexcept = 0;
    /// The peer has left, is dead, or is out of reach for good. The lane must first deliver the
    /// messages that it has from that peer.
    virtual void lose(Peer& peer, Notice why) noexcept = 0;
    /// Reports a permanent failure that is not the fault of any peer.
    virtual void fail(Notice why) noexcept = 0;
    virtual void warn(const Notice& notice) noexcept = 0;
    /// A line for btl_base_verbose.
    virtual void log(const std::string& line) noexcept = 0;
    /// A transfer has to be staged for this reason, which is counted, and logged the first time.
    virtual void fall_back(const std::string& reason) noexcept = 0;
    /// A step of a protocol. Called only with Settings::trace.
    virtual void trace(const Peer& peer, const std::string& step) noexcept = 0;

  protected:
    ~Listener() = default;
};

/// What every part of the transport is given.
struct Services {
    PeerId me;
    const Settings& settings;
    cuda_reg::Registry& registry;
    Counters& counters;
    Listener& listener;
    Arena& arena;
    Alarm& alarm;
    Bell& bell;
    /// Whether the background thread is the one that holds the lock.
    bool in_background = false;
    /// Whether another thread has lately taken this rank's core when the rank gave way. It may be
    /// read without the lock.
    mutable std::atomic<bool> is_core_wanted = false;
    /// Whether a lane is holding messages back until end_bursts(). It may be read without the lock.
    mutable std::atomic<bool> is_in_burst = false;
    /// How many CUDA streams have enqueued calls for which the background thread should keep
    /// polling.
    mutable int streams_to_poll = 0;
    /// Where the node's other ranks look for Lane::is_attentive(), or null.
    mutable std::atomic<bool>* attention = nullptr;
};

class Lane {
  public:
    struct Traits {
        /// Direct copies need memory that is registered with the lane's device.
        bool needs_registration;
        /// Its peers are on this node, so they can open our device memory by IPC.
        bool is_local;
    };

    Lane(const char* its_name, LaneCounters& its_counters, Traits its_traits)
        : name(its_name), counters(its_counters), traits(its_traits) {}
    Lane(const Lane&) = delete;
    Lane& operator=(const Lane&) = delete;
    virtual ~Lane() = default;

    /// Room for one message, registered with CUDA, or null if there is none just now.
    /// After a success the next call on the lane must be commit().
    virtual std::byte* reserve(Peer& peer, std::size_t size) noexcept = 0;
    /// Sends the reserved message. It will arrive once, and after all that were committed before
    /// it.
    virtual void commit(Peer& peer, Tag tag, std::size_t size) noexcept = 0;

    /// Does reserve(), the copy of `head` and a host payload, and commit(). False if there is no
    /// room.
    [[gnu::noinline]] virtual bool send(Peer& peer, Tag tag, Bytes head, const Payload& body,
                                        Haste /*haste*/) noexcept {
        std::byte* room = reserve(peer, head.size() + body.size);
        if (room != nullptr) {
            copy_bytes(room, head);
            body.pack(0, {room + head.size(), body.size});
            commit(peer, tag, head.size() + body.size);
        }
        return room != nullptr;
    }

    /// Sends the message that this lane has just sent to another peer too, with no copy. False if
    /// it cannot.
    virtual bool repeat(Peer& /*peer*/, Tag /*tag*/, std::size_t /*size*/) noexcept {
        return false;
    }
    /// Whether so many messages of that size would be taken now, one after the other. Only a lane
    /// whose reader copies one while the next is written says yes.
    virtual bool has_room_for(Peer& /*peer*/, std::size_t /*count*/,
                              std::size_t /*size*/) noexcept {
        return false;
    }
    /// Sends the messages that were held back to share a packet, and returns whether there were
    /// any. progress() does so too.
    virtual bool end_bursts() noexcept { return false; }

    /// False if the peer has left MPI, or probe() has found it dead. Asking is never an error,
    /// whereas sending to such a peer is.
    virtual bool is_present(Peer& peer) noexcept = 0;

    /// Whether the peer is waiting inside MPI, and so would answer a message at once. It is a hint.
    virtual bool is_attentive(Peer& /*peer*/) noexcept { return false; }

    /// Describes the connection to this peer, for the report.
    virtual std::string state_of(Peer& /*peer*/) { return "it is this rank"; }

    /// False while the lane has only messages for this peer, so that chunks must travel in those.
    virtual bool can_copy(Peer& /*peer*/) noexcept { return true; }
    /// Whether start() is worth trying on the peer's host memory behind `handle`.
    virtual bool reaches(Peer& peer, const Handle& handle) noexcept = 0;
    /// Never refuses. The copy may finish before this returns; a write, once the peer can see it.
    /// Atomic operations go only to a Peer::for_atomics.
    virtual void start(Peer& peer, Copy& copy) noexcept = 0;

    /// The rails that are too far for GPUDirect RDMA from the GPU at that PCI address. Empty if all
    /// are.
    virtual std::optional<RailSet> far_rails(const std::string& /*gpu*/) { return 0; }

    /// Bounce buffers that peers fetch from, and ones that we fetch into. They are apart so that
    /// what waits for a peer can never starve what the peer is waiting for.
    virtual cuda_reg::Pool& outbound() noexcept = 0;
    virtual cuda_reg::Pool& inbound() noexcept = 0;
    /// One of the peer's outbound buffers in our own address space, or null if it must be read.
    virtual const std::byte* view(Peer& peer, std::uint64_t address, std::size_t size) noexcept = 0;

    /// Returns how many things happened.
    virtual int progress() noexcept = 0;
    /// Delivers just the message that the peer's port has found.
    virtual void deliver_next(Peer& /*peer*/) noexcept {}

    /// Checks on a peer that we have been waiting for. If it is gone, a later progress call reports
    /// that through lose().
    virtual void probe(Peer& peer) noexcept = 0;
    /// Call this until it returns true. All committed messages will then arrive even if this
    /// process exits.
    virtual bool flush(Peer& peer) noexcept = 0;

    const char* const name;
    LaneCounters& counters;
    const Traits traits;
};

inline std::size_t Peer::piece_size(std::size_t head, std::size_t total) const noexcept {
    constexpr std::size_t pieces = 4;
    const std::size_t wanted =
        lane.traits.is_local
            ? std::max(processor.shortest_piece, total / pieces + RingLayout::line - 1)
            : SIZE_MAX;
    return std::min(max_message - head, wanted) / RingLayout::line * RingLayout::line;
}

[[gnu::always_inline]] inline void Peer::count_message(std::size_t size) noexcept {
    lane.counters.messages.add(size);
    bytes_to += size;
}

}  // namespace vrdma
