#include "lanes/shm/shm_lane.hpp"

#include <csignal>
#include <system_error>

namespace vrdma::shm {
namespace {

// The most messages that are taken from one ring at a time, so that a flood from one peer does not
// keep the others waiting.
constexpr int burst = 64;
// A small ring grows if it has gone round so often in so short a time. Only so many do, which
// bounds the memory of a job in which all talk to all.
constexpr unsigned busy_laps = 8;
constexpr Millis busy_time(2);
constexpr unsigned most_grown_rings = 16;

LocalPeer& local_peer(Peer& peer) {
    return static_cast<LocalPeer&>(peer);
}

}  // namespace

ShmLane::ShmLane(const Services& services)
    : Lane("shm", services.counters.shm, {.needs_registration = false, .is_local = true}),
      services_(services),
      listener_(services.listener),
      segment_(services.settings),
      pool_region_(services.registry, segment_.header().pool_size, Access::none, segment_.pool()),
      pool_(segment_.pool(), services.settings.max_message),
      slots_(services.registry, segment_.slots(), segment_.slots_size()),
      cross_copy_(services),
      outbound_(services.registry, {services.settings.chunk_size, 1,
                                    services.settings.bounce_slots(), Access::none, slots_.data()}),
      inbound_(services.registry,
               services.arena.cut(services.settings.chunk_size, services.settings.local_slots(),
                                  Access::none)) {
    services.bell.move_to(&bell_);
    services.attention = &segment_.header().is_attentive;
    try {
        doorbell_.emplace(address());
    } catch (const std::system_error& error) {
        listener_.log(std::string("no rank can wake another's thread (") + error.what() + ')');
    }
}

ShmLane::~ShmLane() {
    services_.bell.move_to(nullptr);
    services_.attention = nullptr;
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
    pool_.forget(peer.in_our_pool);
    listener_.lose(peer, {"neighbour-lost", {std::to_string(peer.address.pid), why}});
}

bool ShmLane::is_present(Peer& peer) noexcept {
    return local_peer(peer).why_gone == nullptr && attach(local_peer(peer)) &&
           local_peer(peer).segment->header().closed == 0;
}

bool ShmLane::is_attentive(Peer& peer) noexcept {
    const std::optional<Segment>& segment = local_peer(peer).segment;
    return segment && segment->header().is_attentive.load(std::memory_order_relaxed);
}

bool ShmLane::attach(LocalPeer& peer) noexcept {
    if (peer.segment || peer.why_gone != nullptr || peer.lost) {
        return peer.segment.has_value();
    }
    try {
        peer.segment.emplace(peer.address);
        bell_ |= PolledRings::claims_changed;  // which has us clear up after those who have left
    } catch (const std::system_error& error) {
        if (error.code().value() != EINVAL && error.code().value() != EIDRM) {
            lose(peer, std::string("its shared memory is closed to us (") + error.what() + ")");
            return false;
        }
        // The peer counts as having finalized, unless it has left a claim open.
        peer.left = std::ranges::none_of(segment_.used_claims(), [&](const RingClaim& claim) {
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
        bell_ |= PolledRings::claims_changed;  // which brings the next progress call there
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
        if (claim.state == expected &&
            claim.state.compare_exchange_strong(expected, RingClaim::claimed)) {
            auto part =
                map_part(peer, peer.segment->ring(number), peer.segment->rings(number).stride);
            if (!part) {
                claim.state = RingClaim::vacant;
                return false;
            }
            claim.sender = services_.me;
            claim.address = address();
            peer.out.emplace(services_.registry, *peer.segment, number, std::move(part));
            peer.out->end.announce = [this, &peer, number] {
                ring_bell(peer, PolledRings::news_of(number));
            };
            peer.port.send_through(peer.lost ? nullptr : &peer.out->end);
            std::atomic<std::uint32_t>& used = peer.segment->header().claims_used;
            for (std::uint32_t seen = used;
                 seen <= number && !used.compare_exchange_weak(seen, number + 1);) {
            }
            claim.state = RingClaim::open;
            ring_bell(peer, PolledRings::claims_changed);
            return true;
        }
    }
    listener_.fail({"no-ring", {std::to_string(claims.size())}, peer.id});
    peer.left = true;  // so that its loss brings no second message
    lose(peer, "it has no ring left for this rank");
    return false;
}

void ShmLane::ring_bell(const LocalPeer& peer, std::uint32_t news) noexcept {
    if (Bell::ring(peer.segment->header().bell, news) && doorbell_) {
        doorbell_->ring(peer.address);
    }
}

void ShmLane::take_news() noexcept {
    const std::uint32_t news = bell_.fetch_and(~Bell::news) & Bell::news;
    polled_.take_news(news);
    if ((news & PolledRings::claims_changed) != 0) {
        accept_claims();
    }
}

void ShmLane::accept(LocalPeer& sender, std::size_t number) noexcept {
    RingReader& ring = sender.in
                           .emplace(services_.registry, segment_, number, Mapping(),
                                    services_.settings.max_message)
                           .end;
    sender.port.receive_through(sender.lost ? nullptr : &ring);
    polled_.add(sender, number);
    // The sender uses its pool only once we have mapped that, or its messages would vanish if it
    // ended first.
    try {
        if (attach(sender)) {
            const std::size_t size = sender.segment->header().pool_size;
            sender.pool = sender.segment->map(sender.segment->pool(), size);
            sender.pool_region.emplace(services_.registry, size, Access::none, sender.pool.get());
            ring.read_pool({sender.pool.get(), size});
        }
    } catch (const std::system_error& error) {
        listener_.fall_back(std::string("shared memory: a peer's pool cannot be mapped: ") +
                            error.what());
    }
}

void ShmLane::accept_claims() noexcept {
    const std::span claims = segment_.used_claims();
    for (std::size_t number = 0; number < claims.size(); ++number) {
        const RingClaim& claim = claims[number];
        LocalPeer* sender =
            claim.state >= RingClaim::open ? peer(claim.sender, claim.address) : nullptr;
        if (sender != nullptr && !sender->in) {
            accept(*sender, number);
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
        polled_.remove(peer);
        peer.port.receive_through(nullptr);
        peer.in.reset();
        peer.pool_region.reset();
        peer.pool.reset();
        segment_.vacate(number);
    }
    // A rank that was killed may have left us copying from its bounce buffers.
    if (peer.segment && (!peer.slots || peer.segment->header().closed != 0)) {
        std::erase(written_to_, &peer);
        pool_.forget(peer.in_our_pool);
        peer.slots.reset();
        peer.port.send_through(nullptr);
        peer.out.reset();
        peer.segment.reset();
    }
}

void ShmLane::review(LocalPeer& to) noexcept {
    RingWriter& ring = to.out->end;
    const Clock::time_point time = Clock::now();
    if (ring.capacity() == to.out->full_capacity || grown_rings_ == most_grown_rings) {
        to.next_review = UINT64_MAX;
        return;
    }
    // An offer that is still open counts on the ring's positions.
    if (time - std::exchange(to.reviewed, time) < busy_time && ring.has_room(RingLayout::cell) &&
        cross_copy_.idle()) {
        to.out->grow();
        ++grown_rings_;
    }
    to.next_review = ring.position() + busy_laps * ring.capacity();
}

inline std::byte* ShmLane::reserve(LocalPeer& to, std::size_t size, bool is_streamed) noexcept {
    if (!to.out && !open_ring(to)) {
        return nullptr;
    }
    note_writing(to);
    RingWriter& ring = to.out->end;
    if (ring.position() >= to.next_review) [[unlikely]] {
        review(to);
    }
    std::byte* pooled =
        (is_streamed || !ring.suits(size)) && ring.may_point() && ring.has_room(RingLayout::cell)
            ? pool_.reserve(to.in_our_pool, size)
            : nullptr;
    is_reserved_in_pool_ = pooled != nullptr;
    // A peer that has its share of the pool will soon free some. Until then, a long message would
    // only fill its ring.
    return pooled != nullptr || (to.in_our_pool.blocks > 1 && size > ring.capacity() / 2)
               ? pooled
               : ring.reserve(size);
}

std::byte* ShmLane::reserve(Peer& peer, std::size_t size) noexcept {
    return reserve(local_peer(peer), size, false);
}

void ShmLane::commit(Peer& peer, Tag tag, std::size_t size) noexcept {
    LocalPeer& to = local_peer(peer);
    is_reserved_in_pool_ ? pool_.commit(to.in_our_pool, to.out->end, tag, size)
                         : to.out->end.commit(tag, size);
}

bool ShmLane::send(Peer& peer, Tag tag, Bytes head, const Payload& body, Haste /*haste*/) noexcept {
    if (local_peer(peer).is_written_to && body.layout == nullptr &&
        peer.port.try_send(tag, head, {body.base, body.size})) {
        is_reserved_in_pool_ = false;  // so it cannot be repeated
        return true;
    }
    return reserve_and_send(peer, tag, head, body);
}

[[gnu::flatten]] bool ShmLane::reserve_and_send(Peer& peer, Tag tag, Bytes head,
                                                const Payload& body) noexcept {
    std::byte* room = reserve(local_peer(peer), head.size() + body.size, tag::is_streamed(tag));
    if (room == nullptr) {
        return false;
    }
    RingWriter& ring = local_peer(peer).out->end;
    if (body.layout == nullptr && is_reserved_in_pool_) {
        copy_bytes(room, head);
        ring.copy_in(room + head.size(), {body.base, body.size});
    } else if (body.layout == nullptr) {
        ring.fill(room, head, {body.base, body.size});
    } else {
        ring.bypasses_caches(body.size) ? body.pack_for_far_peer(room + head.size())
                                        : body.pack(0, {room + head.size(), body.size});
        copy_bytes(room, head);
    }
    commit(peer, tag, head.size() + body.size);
    return true;
}

bool ShmLane::repeat(Peer& peer, Tag tag, std::size_t size) noexcept {
    LocalPeer& to = local_peer(peer);
    if (!is_reserved_in_pool_ || !to.out || !to.out->end.may_point() ||
        !to.out->end.has_room(RingLayout::cell)) {
        return false;
    }
    note_writing(to);
    pool_.repeat(to.in_our_pool, to.out->end, tag, size);
    return true;
}

bool ShmLane::has_room_for(Peer& peer, std::size_t count, std::size_t size) noexcept {
    LocalPeer& to = local_peer(peer);
    return to.out && to.out->end.may_point() && to.out->end.has_room(count * RingLayout::cell) &&
           pool_.has_room(to.in_our_pool, count, size);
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

void ShmLane::look_into(LocalPeer& peer, RingMessage record) noexcept {
    if (record.tag == tag::pooled) {
        lose(peer, "its ring holds a message of an impossible size");
    } else if (record.tag == tag::growth) {
        peer.in->grow();
    } else if (!cross_copy_.consider(peer, record.bytes)) {
        lose(peer, "it sent a malformed offer");
    }
}

inline void ShmLane::deliver(LocalPeer& from, RingMessage record) noexcept {
    if (record.tag < tag::pooled && record.tag != tag::offer) [[likely]] {
        listener_.receive(from, record.tag, record.bytes);
    } else {
        look_into(from, record);
    }
}

void ShmLane::deliver_next(Peer& peer) noexcept {
    local_peer(peer).in->end.read([&](RingMessage record) { deliver(local_peer(peer), record); });
}

int ShmLane::drain(LocalPeer& from) noexcept {
    bool has_had_stream = false;
    const auto take = [&](RingMessage record) {
        has_had_stream = has_had_stream || tag::is_streamed(record.tag);
        deliver(from, record);
    };
    int count = 0;
    while (count < burst && from.in && from.in->end.read(take)) {
        ++count;
        // That stream may have ended a receive. The program gets to post its next one first, or a
        // rank that has fallen behind would copy each long message twice, and so stay behind.
        if (has_had_stream && from.in && from.in->end.has_message() &&
            from.in->end.peek().tag == tag::pushed) {
            break;
        }
    }
    return count;
}

Peer* ShmLane::await_polled(unsigned looks, std::size_t likely_size) noexcept {
    const std::vector<LocalPeer*>& peers = polled_.peers();
    const std::size_t count = peers.size();
    for (std::size_t looked = 0; count > 0 && !has_news(); pause_briefly()) {
        for (std::size_t i = 0; i < count; ++i) {
            next_looked_at_ = next_looked_at_ + 1 < count ? next_looked_at_ + 1 : 0;
            if (peers[next_looked_at_]->port.await([] { return 1; }, likely_size)) {
                return peers[next_looked_at_];
            }
        }
        if ((looked += RingReader::looks_in_a_pause + count) >= looks) {
            break;
        }
    }
    return nullptr;
}

void ShmLane::add_doorbell(std::vector<int>& descriptors) noexcept {
    if (doorbell_) {
        descriptors.push_back(doorbell_->listen());
    }
}

void ShmLane::tick() noexcept {
    polled_.drop_idle();
    if (written_to_.empty()) {
        return;
    }
    // A thread that starts to listen looks at its rings once more, so one look here is enough.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (LocalPeer* peer : written_to_) {
        auto& listens = peer->segment->header().listens;
        if (listens.load(std::memory_order_relaxed) != 0 && doorbell_ &&
            !peer->out->end.is_drained() && listens.exchange(0) != 0) {
            doorbell_->ring(peer->address);
        }
        peer->is_written_to = false;
    }
    written_to_.clear();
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
