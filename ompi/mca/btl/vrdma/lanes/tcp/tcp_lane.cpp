#include "lanes/tcp/tcp_lane.hpp"

#include <string>
#include <utility>

namespace vrdma::tcp {
namespace {

// Further messages wait in the backlog, so that a slow socket does not use up the socket's buffers.
constexpr unsigned most_unsent = 64;

cuda_reg::Pool::Shape bounce_buffers(Arena& arena, const Settings& settings) {
    return arena.cut(settings.chunk_size, settings.local_slots(), Access::none);
}

}  // namespace

TcpLane::TcpLane(const Services& services)
    : Lane("tcp", services.counters.tcp, {.needs_registration = false, .is_local = false}),
      services_(services),
      arena_(services_.registry, services_.settings),
      outbound_(services_.registry, bounce_buffers(arena_, services_.settings)),
      inbound_(services_.registry, bounce_buffers(arena_, services_.settings)) {
    arena_.seal();
}

Peer& TcpLane::add(PeerId id, std::unique_ptr<Socket> socket) {
    const auto [entry, is_new] = peers_.try_emplace(id, *this, id);
    if (is_new) {
        entry->second.socket = std::move(socket);
    }
    return entry->second;
}

Peer* TcpLane::find(PeerId id) noexcept {
    const auto found = peers_.find(id);
    return found != peers_.end() ? &found->second : nullptr;
}

std::string TcpLane::state_of(Peer& peer) {
    return std::to_string(static_cast<TcpPeer&>(peer).socket->unsent) +
           " messages wait for its socket";
}

void TcpLane::probe(Peer& peer) noexcept {
    // Only a connection can tell of the peer's death.
    auto& to = static_cast<TcpPeer&>(peer);
    if (!services_.in_background && !to.has_sent && !to.has_received &&
        to.socket->parting() == Socket::Parting::too_early) {
        tell(to, Kind::hello);
    }
}

bool TcpLane::flush(Peer& peer) noexcept {
    auto& to = static_cast<TcpPeer&>(peer);
    if (to.copies.empty() && (to.has_sent || to.has_received) &&
        to.socket->parting() == Socket::Parting::unknown &&
        !std::exchange(to.has_sent_goodbye, true)) {
        tell(to, Kind::goodbye);
    }
    return to.socket->unsent == 0 && to.copies.empty();
}

std::byte* TcpLane::allocate(TcpPeer& to, std::size_t size) noexcept {
    reserved_ = to.socket->reserve(sizeof(Header) + size);
    return reserved_ != nullptr ? reserved_ + sizeof(Header) : nullptr;
}

/// The background thread may not call Open MPI, so it finds no room.
std::byte* TcpLane::reserve(Peer& peer, std::size_t size) noexcept {
    auto& to = static_cast<TcpPeer&>(peer);
    return !services_.in_background && to.socket->unsent < most_unsent ? allocate(to, size)
                                                                       : nullptr;
}

void TcpLane::commit(Peer& peer, Tag tag, std::size_t /*size*/) noexcept {
    post(static_cast<TcpPeer&>(peer), Kind::message, tag);
}

void TcpLane::post(TcpPeer& to, Kind kind, Tag tag) noexcept {
    new (reserved_) Header{services_.me, kind, tag, {}};
    to.has_sent = true;
    if (!to.socket->send()) {
        on_failure(to.id);
    }
}

void TcpLane::tell(TcpPeer& to, Kind kind, Bytes body) noexcept {
    if (std::byte* room = allocate(to, body.size())) {
        copy_bytes(room, body);
        post(to, kind, 0);
    } else {
        on_failure(to.id);
    }
}

void TcpLane::put(TcpPeer& to, const Read& what) noexcept {
    if (!to.socket->put(what.source, what.target, what.size)) {
        on_failure(to.id);
    }
}

void TcpLane::start(Peer& peer, Copy& copy) noexcept {
    auto& other = static_cast<TcpPeer&>(peer);
    if (other.lost) {
        copy.finish(Result::failed);
        return;
    }
    other.copies.push_back(&copy);
    ++other.unstarted;
    if (services_.in_background) {
        left_by_background_.push_back(&other);
        has_work_ = true;
    } else {
        start_copies(other);
    }
}

void TcpLane::start_copies(TcpPeer& peer) noexcept {
    for (; peer.unstarted > 0; --peer.unstarted) {
        const Copy& copy = *peer.copies[peer.copies.size() - peer.unstarted];
        if (copy.direction == Direction::read) {
            tell(peer, Kind::read, encode(Read{copy.remote, to_wire(copy.local), copy.size}));
        } else {
            put(peer, {to_wire(copy.local), copy.remote, copy.size});
            tell(peer, Kind::receipt_wanted);
        }
    }
}

void TcpLane::on_packet(Peer& from, Bytes packet) noexcept {
    auto& sender = static_cast<TcpPeer&>(from);
    sender.has_received = true;
    if (!from.lost && !receive(sender, load<Header>(packet), packet.subspan(sizeof(Header)))) {
        on_failure(from.id);
    }
}

bool TcpLane::receive(TcpPeer& from, const Header& header, Bytes body) noexcept {
    const auto read = decode<Read>(body);
    if (header.kind == Kind::message) {
        services_.listener.receive(from, header.tag, body);
    } else if (header.kind == Kind::read && read) {
        put(from, *read);
        tell(from, Kind::receipt);
    } else if (header.kind == Kind::receipt_wanted) {
        tell(from, Kind::receipt);
    } else if (header.kind == Kind::receipt && from.copies.size() > from.unstarted) {
        from.copies.front()->finish(Result::done);
        from.copies.pop_front();
    } else if (header.kind == Kind::goodbye) {
        lose(from, true);
    } else {
        return header.kind == Kind::hello;
    }
    return true;
}

void TcpLane::on_failure(PeerId id) noexcept {
    const std::scoped_lock guard(failures_mutex_);
    failures_.push_back(id);
    has_work_ = true;
}

void TcpLane::lose(TcpPeer& peer, bool has_left) noexcept {
    peer.left = peer.lost ? peer.left : has_left;
    services_.listener.lose(peer, {"tcp-lost", {}});
    peer.unstarted = 0;
    for (Copy* copy : std::exchange(peer.copies, {})) {
        copy->finish(Result::failed);
    }
}

int TcpLane::progress() noexcept {
    if (services_.in_background) {
        return 0;
    }
    std::unique_lock guard(failures_mutex_);
    has_work_ = false;
    const std::vector<PeerId> failed = std::exchange(failures_, {});
    guard.unlock();
    for (TcpPeer* peer : std::exchange(left_by_background_, {})) {
        start_copies(*peer);
    }
    for (const PeerId id : failed) {
        if (auto* peer = static_cast<TcpPeer*>(find(id))) {
            const Socket::Parting parting = peer->socket->parting();
            lose(*peer, parting == Socket::Parting::in_time || peer->has_sent_goodbye);
        }
    }
    return 1;
}

}  // namespace vrdma::tcp
