#include "runtime/tcp_lane.hpp"

#include "openmpi/modex.hpp"
#include "openmpi/other_btls.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::mca {
namespace {

// Further messages wait in the backlog, so that a slow socket does not use up the BTL's pools.
constexpr unsigned most_unsent = 64;
// The BTL counts a put's bytes in 32 bits.
constexpr std::size_t longest_put = std::size_t{1} << 30U;

cuda_reg::Pool::Shape bounce_buffers(Arena& arena, const Settings& settings) {
    return arena.cut(settings.chunk_size, settings.local_slots(), Access::none);
}

}  // namespace

bool TcpLane::start_listening() {
    ompi::take_messages<on_arrival>(tag::tcp);
    return !modules_of("tcp").empty();
}

TcpLane::TcpLane(Transport& transport)
    : Lane("tcp", transport.services().counters.tcp,
           {.needs_registration = false, .is_local = false}),
      transport_(transport),
      services_(transport.services()),
      arena_(services_.registry, services_.settings),
      outbound_(services_.registry, bounce_buffers(arena_, services_.settings)),
      inbound_(services_.registry, bounce_buffers(arena_, services_.settings)) {
    arena_.seal();
}

/// The BTL has a module for each network interface. Only one is used, so that order is kept.
Peer* TcpLane::peer(PeerId id, std::uint32_t max_message) {
    opal_proc_t* process = opal_proc_for_name(name_of(id));
    for (mca_btl_base_module_t* btl : modules_of("tcp")) {
        mca_btl_base_endpoint_t* route = nullptr;
        if (btl->btl_add_procs(btl, 1, &process, &route, nullptr) != OPAL_SUCCESS ||
            route == nullptr) {
            continue;
        }
        const std::scoped_lock guard(transport_.lock());
        const auto [entry, is_new] = peers_.try_emplace(id, *this, id);
        TcpPeer& peer = entry->second;
        if (is_new) {
            peer.btl = btl;
            peer.route = route;
            peer.max_message = std::min({std::size_t{max_message}, services_.settings.max_message,
                                         btl->btl_max_send_size - sizeof(Header)});
            transport_.adopt(peer);
        }
        return &peer;
    }
    return nullptr;
}

Peer* TcpLane::find(PeerId id) noexcept {
    const auto found = peers_.find(id);
    return found != peers_.end() ? &found->second : nullptr;
}

std::string TcpLane::state_of(Peer& peer) {
    return std::to_string(static_cast<TcpPeer&>(peer).unsent) + " messages wait for its socket";
}

bool TcpLane::flush(Peer& peer) noexcept {
    auto& to = static_cast<TcpPeer&>(peer);
    return to.unsent == 0 && to.copies.empty();
}

std::byte* TcpLane::allocate(TcpPeer& to, std::size_t size) noexcept {
    reserved_ = to.btl->btl_alloc(to.btl, to.route, MCA_BTL_NO_ORDER, sizeof(Header) + size,
                                  MCA_BTL_DES_FLAGS_PRIORITY | MCA_BTL_DES_FLAGS_BTL_OWNERSHIP |
                                      MCA_BTL_DES_SEND_ALWAYS_CALLBACK);
    return reserved_ != nullptr
               ? static_cast<std::byte*>(reserved_->des_segments->seg_addr.pval) + sizeof(Header)
               : nullptr;
}

/// The background thread may not call Open MPI, so it finds no room.
std::byte* TcpLane::reserve(Peer& peer, std::size_t size) noexcept {
    auto& to = static_cast<TcpPeer&>(peer);
    return !services_.in_background && to.unsent < most_unsent ? allocate(to, size) : nullptr;
}

void TcpLane::commit(Peer& peer, Tag tag, std::size_t /*size*/) noexcept {
    post(static_cast<TcpPeer&>(peer), Kind::message, tag);
}

void TcpLane::post(TcpPeer& to, Kind kind, Tag tag) noexcept {
    new (reserved_->des_segments->seg_addr.pval) Header{services_.me, kind, tag, {}};
    reserved_->des_cbdata = &to;
    reserved_->des_cbfunc = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*,
                               mca_btl_base_descriptor_t* sent, int /*status*/) {
        --static_cast<TcpPeer*>(sent->des_cbdata)->unsent;
    };
    ++to.unsent;
    if (to.btl->btl_send(to.btl, to.route, reserved_, tag::tcp) < 0) {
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
    const auto on_sent = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*, void* /*data*/,
                            mca_btl_base_registration_handle_t*, void* peer, void* /*unused*/,
                            int /*status*/) { --static_cast<TcpPeer*>(peer)->unsent; };
    for (std::size_t done = 0; done < what.size; done += longest_put) {
        ++to.unsent;
        if (to.btl->btl_put(to.btl, to.route, from_wire(what.source + done), what.target + done,
                            nullptr, nullptr, std::min(what.size - done, longest_put), 0,
                            MCA_BTL_NO_ORDER, on_sent, &to, nullptr) != OPAL_SUCCESS) {
            on_failure(to.id);
        }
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

void TcpLane::on_arrival(Bytes packet) noexcept {
    const auto header = decode_front<Header>(packet);
    Peer* from = header && runtime != nullptr ? find_peer(name_of(header->from)) : nullptr;
    if (from == nullptr || &from->lane != runtime->tcp()) {
        return;
    }
    TcpLane& lane = *runtime->tcp();
    const std::scoped_lock guard(lane.transport_.lock());
    if (!from->lost &&
        !lane.receive(static_cast<TcpPeer&>(*from), *header, packet.subspan(sizeof(Header)))) {
        lane.on_failure(from->id);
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
    } else {
        return false;
    }
    return true;
}

void TcpLane::on_failure(PeerId id) noexcept {
    const std::scoped_lock guard(failures_mutex_);
    failures_.push_back(id);
    has_work_ = true;
}

int TcpLane::progress() noexcept {
    std::unique_lock guard(failures_mutex_);
    has_work_ = false;
    const std::vector<PeerId> failed = std::exchange(failures_, {});
    guard.unlock();
    for (TcpPeer* peer : std::exchange(left_by_background_, {})) {
        start_copies(*peer);
    }
    for (const PeerId id : failed) {
        if (auto* peer = static_cast<TcpPeer*>(find(id))) {
            // A socket also closes when its rank ends normally.
            peer->left = flush(*peer);
            services_.listener.lose(*peer, {"tcp-lost", {}});
            peer->unstarted = 0;
            for (Copy* copy : std::exchange(peer->copies, {})) {
                copy->finish(Result::failed);
            }
        }
    }
    return 1;
}

}  // namespace vrdma::mca
