#include "lanes/shm/shm_lane.hpp"

#include <csignal>
#include <system_error>

namespace vrdma::shm {
namespace {

// The most messages that are taken from one ring at a time, so that a flood from one peer does not
// keep the others waiting.
constexpr int burst = 64;

LocalPeer& local_peer(Peer& peer) {
    return static_cast<LocalPeer&>(peer);
}

}  // namespace

ShmLane::ShmLane(const Services& services)
    : Lane("shm", services.counters.shm, {.needs_registration = false, .is_local = true}),
      services_(services),
      listener_(services.listener),
      largest_(services.settings.max_message),
      segment_(services.settings),
      slots_(services.registry, segment_.slots(), segment_.slots_size()),
      cross_copy_(services),
      outbound_(services.registry, {services.settings.chunk_size, 1,
                                    services.settings.bounce_slots(), Access::none, slots_.data()}),
      inbound_(services.registry,
               services.arena.cut(services.settings.chunk_size, services.settings.local_slots(),
                                  Access::none)) {
    try {
        doorbell_.emplace(address());
    } catch (const std::system_error& error) {
        listener_.log(std::string("no rank can wake another's thread (") + error.what() + ')');
    }
}

ShmLane::~ShmLane() {
    segment_.header().closed = 1;
    for (auto& [id, peer] : peers_) {
        if (peer.out) {
            peer.out->claim.state = RingClaim::closed;
        }
    }
}

LocalPeer* ShmLane::peer(PeerId id, const Address& address) {
    if (address.node != segment_.address().node) {
        return nullptr;
    }
    const auto [entry, added] = peers_.try_emplace(id, *this, id, address);
    if (added && services_.settings.shm_cma && address.pid_space != segment_.address().pid_space) {
        entry->second.cma = LocalPeer::Cma::forbidden;
        listener_.fall_back("cross-memory attach: the ranks are in different PID namespaces");
    }
    return &entry->second;
}

void ShmLane::lose(LocalPeer& peer, const std::string& why) noexcept {
    listener_.lose(peer, {"neighbour-lost", {std::to_string(peer.address.pid), why}});
}

bool ShmLane::is_present(Peer& peer) noexcept {
    return attach(local_peer(peer)) && local_peer(peer).segment->header().closed == 0;
}

bool ShmLane::attach(LocalPeer& peer) noexcept {
    if (peer.segment || peer.why_gone != nullptr || peer.lost) {
        return peer.segment.has_value();
    }
    try {
        peer.segment.emplace(peer.address);
        ++segment_.header().claim_generation;  // which has us clear up after those who have left
    } catch (const std::system_error& error) {
        if (error.code().value() != EINVAL && error.code().value() != EIDRM) {
            lose(peer, std::string("its shared memory is closed to us (") + error.what() + ")");
            return false;
        }
        // The peer counts as having finalized, unless it has left a claim open.
        peer.left = std::ranges::none_of(segment_.claims(), [&](const RingClaim& claim) {
            return claim.state == RingClaim::open && claim.sender == peer.id;
        });
        peer.why_gone = peer.left ? "it has finalized MPI or ended" : "the process has ended";
    }
    return peer.segment.has_value();
}

bool ShmLane::is_gone(LocalPeer& peer) noexcept {
    if (peer.why_gone == nullptr && attach(peer)) {
        // Look at the process before its segment. In the other order, a peer that finalizes and
        // exits in between would seem to have died.
        const bool has_ended = peer.address.pid_space == address().pid_space &&
                               kill(peer.address.pid, 0) != 0 && errno == ESRCH;
        peer.left = peer.segment->header().closed != 0;
        if (peer.left || has_ended) {
            peer.why_gone = peer.left ? "it has already finalized MPI" : "the process has ended";
        }
    }
    return peer.why_gone != nullptr;
}

void ShmLane::lose_once_drained(LocalPeer& peer) noexcept {
    if (!peer.lost && to_lose_.insert(&peer).second) {
        ++segment_.header().claim_generation;  // which brings the next progress call there
    }
}

Mapping ShmLane::map_part(LocalPeer& peer, const std::byte* start, std::size_t size) noexcept {
    try {
        return peer.segment->map(start, size);
    } catch (const std::system_error& error) {
        lose(peer, std::string("its shared memory cannot be mapped; see ulimit -v (") +
                       error.what() + ")");
        return {};
    }
}

bool ShmLane::open_ring(LocalPeer& peer) noexcept {
    if (!attach(peer)) {
        lose_once_drained(peer);
        return false;
    }
    const std::span claims = peer.segment->claims();
    for (std::size_t number = 0; number < claims.size(); ++number) {
        RingClaim& claim = claims[number];
        RingClaim::State expected = RingClaim::vacant;
        if (claim.state.compare_exchange_strong(expected, RingClaim::claimed)) {
            auto part =
                map_part(peer, peer.segment->ring(number), peer.segment->rings(number).stride);
            if (!part) {
                claim.state = RingClaim::vacant;
                return false;
            }
            claim.sender = services_.me;
            claim.address = address();
            peer.out.emplace(services_.registry, *peer.segment, number, std::move(part));
            peer.ring = peer.lost ? nullptr : &peer.out->end;
            receivers_.push_back(&peer);
            claim.state = RingClaim::open;
            ++peer.segment->header().claim_generation;
            return true;
        }
    }
    listener_.fail({"no-ring", {std::to_string(claims.size())}, peer.id});
    peer.left = true;  // so that its loss brings no second message
    lose(peer, "it has no ring left for this rank");
    return false;
}

void ShmLane::accept_claims() noexcept {
    accepted_generation_ = segment_.header().claim_generation;
    const std::span claims = segment_.claims();
    for (std::size_t number = 0; number < claims.size(); ++number) {
        const RingClaim& claim = claims[number];
        LocalPeer* sender =
            claim.state >= RingClaim::open ? peer(claim.sender, claim.address) : nullptr;
        if (sender != nullptr && !sender->in) {
            sender->in.emplace(services_.registry, segment_, number);
            sender->inbound = sender->lost ? nullptr : &sender->in->end;
            senders_.push_back(sender);
        }
    }
    for (auto& [id, peer] : peers_) {
        // Ranks of our own job stay as long as we do.
        if (job_of(id) != job_of(services_.me) && (peer.in || peer.segment) && is_gone(peer)) {
            release_peer(peer);
        }
    }
    for (LocalPeer* gone : std::exchange(to_lose_, {})) {
        while (drain(*gone) > 0) {
        }
        lose(*gone, gone->why_gone);
    }
}

/// Open MPI says nothing when jobs disconnect, so a server would keep a ring for each past client.
void ShmLane::release_peer(LocalPeer& peer) noexcept {
    if (!cross_copy_.idle() || (peer.in && !peer.in->end.idle())) {
        return;
    }
    if (peer.in) {
        const auto number = static_cast<std::size_t>(&peer.in->claim - segment_.claims().data());
        std::erase(senders_, &peer);
        peer.inbound = nullptr;
        peer.in.reset();
        segment_.vacate(number);
    }
    // A rank that was killed may have left us copying from its bounce buffers.
    if (peer.segment && (!peer.slots || peer.segment->header().closed != 0)) {
        std::erase(receivers_, &peer);
        peer.slots.reset();
        peer.ring = nullptr;
        peer.out.reset();
        peer.segment.reset();
    }
}

std::byte* ShmLane::reserve(Peer& peer, std::size_t size) noexcept {
    LocalPeer& to = local_peer(peer);
    return to.out || open_ring(to) ? to.out->end.reserve(size) : nullptr;
}

void ShmLane::commit(Peer& peer, Tag tag, std::size_t size) noexcept {
    local_peer(peer).out->end.commit(tag, size);
}

bool ShmLane::reaches(Peer& peer, const Handle& /*handle*/) noexcept {
    const bool tried = local_peer(peer).cma != LocalPeer::Cma::untried;
    const bool works = cross_copy_.works(local_peer(peer));
    if (tried && !works && services_.settings.shm_cma) {
        listener_.fall_back("cross-memory attach: it is forbidden between these ranks");
    }
    return works;
}

void ShmLane::start(Peer& peer, Copy& copy) noexcept {
    LocalPeer& owner = local_peer(peer);
    if (owner.out || open_ring(owner)) {  // for the offer
        cross_copy_.start(owner, copy);
    } else {
        copy.finish(Result::needs_staging);  // which fails, with the reason, once it is lost
    }
}

const std::byte* ShmLane::view(Peer& peer, std::uint64_t address, std::size_t size) noexcept {
    LocalPeer& owner = local_peer(peer);
    if (!attach(owner)) {
        return nullptr;
    }
    const Header& header = owner.segment->header();
    std::byte* slot = owner.segment->translate(address);
    const std::uint64_t offset = to_wire(slot) - to_wire(owner.segment->slots());
    const std::size_t number = offset / header.slot_stride;
    if (number >= header.slot_count || offset % header.slot_stride != 0 ||
        size > header.slot_stride) {
        lose(owner, "it named a bounce buffer that it does not have");
        return nullptr;
    }
    if (!owner.slots) {
        auto part = map_part(owner, owner.segment->slots(), owner.segment->slots_size());
        if (!part) {
            return nullptr;
        }
        owner.slots.emplace(services_.registry, std::move(part), owner.segment->slots_size());
    }
    return owner.slots->part.get() + offset;
}

void ShmLane::look_into(LocalPeer& peer, Bytes message) noexcept {
    if (message.size() > largest_) {
        lose(peer, "its ring holds a message of an impossible size");
    } else if (!cross_copy_.consider(peer, message)) {
        lose(peer, "it sent a malformed offer");
    }
}

inline void ShmLane::deliver(LocalPeer& from, Tag tag, Bytes message) noexcept {
    if (message.size() <= largest_ && tag != tag::offer) [[likely]] {
        listener_.receive(from, tag, message);
    } else {
        look_into(from, message);
    }
}

void ShmLane::deliver_next(Peer& peer) noexcept {
    peer.inbound->read([&](Tag tag, Bytes message) { deliver(local_peer(peer), tag, message); });
}

int ShmLane::drain(LocalPeer& from) noexcept {
    bool has_had_chunks = false;
    const auto take = [&](Tag tag, Bytes message) {
        has_had_chunks = has_had_chunks || tag == tag::chunk;
        deliver(from, tag, message);
    };
    int count = 0;
    while (count < burst && from.in && from.in->end.read(take)) {
        ++count;
        // Those chunks may have ended a receive. The program gets to post its next one first, or a
        // rank that has fallen behind would copy each long message twice, and so stay behind.
        if (has_had_chunks && from.in && from.in->end.has_message() &&
            from.in->end.next_tag() == tag::rts) {
            break;
        }
    }
    return count;
}

int ShmLane::progress() noexcept {
    if (segment_.header().claim_generation.load(std::memory_order_relaxed) != accepted_generation_)
        [[unlikely]] {
        accept_claims();
    }
    int count = 0;
    // NOLINTNEXTLINE(modernize-loop-convert): a nested call may add a sender
    for (std::size_t i = 0; i < senders_.size(); ++i) {
        if (senders_[i]->in->end.has_message()) {
            count += drain(*senders_[i]);
        }
    }
    return cross_copy_.idle() ? count : count + cross_copy_.progress();
}

void ShmLane::listen(std::vector<int>& descriptors, bool wants_room) noexcept {
    if (!doorbell_) {
        return;
    }
    descriptors.push_back(doorbell_->listen());
    segment_.header().listens = 1;
    for (LocalPeer* peer : receivers_) {
        if (wants_room && !peer->out->end.is_drained()) {
            peer->out->claim.wants_room = 1;
        }
    }
}

void ShmLane::wake_peers() noexcept {
    if (!doorbell_) {
        return;
    }
    for (LocalPeer* peer : receivers_) {
        auto& listens = peer->segment->header().listens;
        if (listens.load(std::memory_order_relaxed) != 0 && !peer->out->end.is_drained()) {
            doorbell_->ring(peer->address, listens);
        }
    }
    for (LocalPeer* peer : senders_) {
        auto& wants_room = peer->in->claim.wants_room;
        if (wants_room.load(std::memory_order_relaxed) != 0 && peer->in->end.idle()) {
            doorbell_->ring(peer->address, wants_room);
        }
    }
}

std::string ShmLane::state_of(Peer& peer) {
    LocalPeer& other = local_peer(peer);
    return is_gone(other) ? other.why_gone
                          : "process " + std::to_string(other.address.pid) + " is running";
}

void ShmLane::probe(Peer& peer) noexcept {
    if (is_gone(local_peer(peer))) {
        lose_once_drained(local_peer(peer));
    }
}

}  // namespace vrdma::shm
