#include "engine/transport.hpp"

#include <set>
#include <thread>

namespace vrdma {
namespace {

constexpr unsigned polls_between_watches = 16;

}  // namespace

Transport::Transport(PeerId me, Settings settings, cuda_reg::Registry& registry, Counters& counters,
                     TransportCallbacks& callbacks)
    : callbacks_(callbacks),
      settings_(std::move(settings)),
      alarm_(settings_.background_progress),
      arena_(registry, settings_),
      services_{me, settings_, registry, counters, *this, arena_, alarm_},
      lanes_(services_),
      copier_(services_),
      memories_(services_, callbacks, copier_),
      outbox_(services_),
      pipeline_(services_, memories_, outbox_, copier_, lanes_.loopback()) {
    Lock::can_be_biased();  // now, and not in the first message
    arena_.seal();
}

Peer* Transport::add_peer(PeerId id, Bytes address) {
    const std::scoped_lock guard(lock_);
    if (std::exchange(wants_background_, false)) {
        try {
            background_.emplace(static_cast<Background::Work&>(*this), lock_, alarm_);
        } catch (const std::system_error& error) {
            warn({"no-thread", {error.what()}});
        }
    }
    return lanes_.choose(id, address);
}

void Transport::attach(Protocol* protocol) noexcept {
    const std::scoped_lock guard(lock_);
    matching_ = protocol;
    lanes_.has_protocol = protocol != nullptr;
    if (protocol != nullptr) {
        services_.registry.register_only_arenas();  // as only ob1 copies from rings and packets
    }
}

void Transport::attach_windows(Protocol* protocol) noexcept {
    const std::scoped_lock guard(lock_);
    windows_ = protocol;
}

void Transport::flush(Peer& peer) noexcept {
    const auto drained = [&] {
        const std::scoped_lock guard(lock_);
        Peer* twin = peer.for_atomics;
        return peer.lost || (peer.backlog.empty() && peer.lane.flush(peer) &&
                             (twin == nullptr || twin->lost || twin->lane.flush(*twin)));
    };
    while (!drained()) {
        wait_a_round();
    }
}

void Transport::allocate_buffer(Fragment& fragment, std::size_t size) noexcept {
    const std::scoped_lock guard(lock_);
    outbox_.allocate_buffer(fragment, size);
}

void Transport::release_buffer(Fragment& fragment) noexcept {
    const std::scoped_lock guard(lock_);
    Outbox::release_buffer(fragment);
}

bool Transport::send(Fragment& fragment) noexcept {
    const std::scoped_lock guard(lock_);
    return outbox_.send(fragment);
}

void Transport::expect_device_data(const void* address) noexcept {
    const auto is_registering = [&] {
        const std::scoped_lock guard(lock_);
        services_.registry.catch_up(services_.registry.locate(address));
        return services_.registry.is_registering();
    };
    while (is_registering()) {
        std::this_thread::yield();
    }
}

cuda_reg::GpuContext* Transport::locate(const void* address) noexcept {
    const std::scoped_lock guard(lock_);
    return services_.registry.locate(address);
}

Memory& Transport::register_memory(Peer* peer, void* base, std::size_t size,
                                   Access access) noexcept {
    const std::scoped_lock guard(lock_);
    Payload payload{static_cast<std::byte*>(base), size};
    if (size > 0 && (payload.device = services_.registry.locate(base)) != nullptr) {
        copier_.follow_kernels(payload);
    }
    // Wait for the kernels now. A window's handle is given out only once, so one that said "kernels
    // pending" would make peers ask the owner before every access.
    while (access == Access::all && copier_.poll_kernels(payload) == Result::pending) {
        unlocked([] { std::this_thread::yield(); });
    }
    return register_payload(peer, payload, access, true);
}

Memory& Transport::register_payload(Peer* peer, Payload& payload, Access access,
                                    bool direct) noexcept {
    const bool for_verbs =
        peer != nullptr ? peer->lane.traits.needs_registration : lanes_.uses_verbs();
    Memory& memory =
        memories_.add(payload, access, direct && for_verbs ? lanes_.prepare_rdma(peer) : 0);
    payload.kernels = nullptr;
    if (memory.layout != nullptr || !direct) {
        return memory;
    }
    if (memory.device != nullptr) {
        pipeline_.prepare(memory, peer == nullptr || !for_verbs, for_verbs);
    } else if (access == Access::all && memory.handle.has_keys != 0) {
        memory.handle.atomic_rail = lanes_.atomic_rail(memory.handle.barred_rails);
    }
    return memory;
}

Memory& Transport::expose(Payload payload, bool for_verbs) noexcept {
    Memory& memory =
        memories_.add(payload, Access::all, for_verbs ? lanes_.prepare_rdma(nullptr) : 0);
    if (memory.device != nullptr) {
        pipeline_.prepare(memory, !for_verbs, for_verbs);
    }
    return memory;
}

void Transport::deregister_memory(Memory& memory) noexcept {
    const std::scoped_lock guard(lock_);
    memories_.release(memory);
}

void Transport::start(Transfer& transfer) noexcept {
    const std::scoped_lock guard(lock_);
    pipeline_.start(transfer);
    alarm_.set();
    run_completions();
}

int Transport::progress() noexcept {
    const std::unique_lock guard(lock_, std::try_to_lock);
    if (!guard) {
        return 0;
    }
    int count = has_postponed_ ? run_postponed() : 0;
    count += lanes_.progress();
    if (has_waiting_work()) {
        count += progress_waiting_work();
    }
    if (++polls_ % polls_between_watches == 0) [[unlikely]] {
        watch();
    }
    return count + run_completions();
}

void Transport::watch() noexcept {
    for_each_protocol([](Protocol& protocol) { protocol.watch(); });
    lanes_.wake_peers();
    pipeline_.sweep();
    probe_peers();
}

void Transport::probe_peers() noexcept {
    if (probe_ticker_.due() && std::exchange(has_watched_, true)) {
        for (Peer* peer : awaited_peers()) {
            peer->lane.probe(*peer);
        }
    }
}

std::vector<Peer*> Transport::awaited_peers() noexcept {
    const std::scoped_lock guard(lock_);
    std::vector<Peer*> awaited = outbox_.blocked();
    pipeline_.list_peers(awaited);
    for_each_protocol([&](Protocol& protocol) { protocol.list_peers(awaited); });
    std::ranges::sort(awaited);
    awaited.erase(std::unique(awaited.begin(), awaited.end()), awaited.end());
    std::erase_if(awaited, [](const Peer* peer) { return peer->lost; });
    return awaited;
}

int Transport::progress_waiting_work() noexcept {
    int count = outbox_.progress();
    count += is_busy(matching_) ? matching_->progress() : 0;
    count += is_busy(windows_) ? windows_->progress() : 0;
    count += pipeline_.idle() ? 0 : pipeline_.progress();
    return copier_.idle() ? count : count + copier_.progress();
}

std::uint64_t Transport::activity() noexcept {
    const std::scoped_lock guard(lock_);
    const Counters& counters = services_.counters;
    std::uint64_t sum = arrivals_;
    for (const LaneCounters* lane :
         {&counters.self, &counters.shm, &counters.verbs, &counters.tcp}) {
        sum += lane->messages.count + lane->one_sided;
        for (const Tally& way : lane->transfers) {
            sum += way.count;
        }
    }
    return sum;
}

void Transport::visit_pending(const VisitPending& visit) {
    const std::scoped_lock guard(lock_);
    for_each_protocol([&](Protocol& protocol) { protocol.visit_pending(visit); });
    for (Peer* peer : outbox_.blocked()) {
        visit({"messages, waiting for room or a connection", peer});
    }
    std::vector<Peer*> awaited;
    pipeline_.list_peers(awaited);
    for (Peer* peer : std::set(awaited.begin(), awaited.end())) {
        visit({"streams of chunks, under way", peer});
    }
}

void Transport::run_failures() noexcept {
    while (!failures_.empty()) {
        const Failure failure = std::move(failures_.front());
        failures_.pop_front();
        unlocked([&] { callbacks_.fail(failure.why, failure.culprit); });
    }
}

void Transport::end(Transfer& transfer) noexcept {
    if (transfer.result != Result::done) [[unlikely]] {
        report_loss(*transfer.peer);
    }
    if (transfer.protocol != nullptr) {
        transfer.protocol->transferred(transfer);
    } else {
        run_failures();
        unlocked([&] { callbacks_.transferred(transfer); });
    }
}

int Transport::run_queued_completions() noexcept {
    for (int count = 0;; ++count) {
        if (!failures_.empty()) [[unlikely]] {
            run_failures();
        } else if (Completion* completion = completions_.pop()) {
            completion->notify(*completion);
        } else if (Fragment* fragment = outbox_.next_sent()) {
            if (!fragment->delivered && !fragment->is_optional) {
                report_loss(*fragment->peer);
                run_failures();
            }
            unlocked([&] { callbacks_.sent(*fragment); });
        } else if (Transfer* transfer = pipeline_.next_finished()) {
            end(*transfer);
        } else {
            return count;
        }
    }
}

bool Transport::pass_on(Peer& from, Tag tag, Bytes message) noexcept {
    if (tag::is_matching(tag)) {
        return matching_ != nullptr && matching_->receive(from, tag, message);
    }
    // A window's last unlock may come after all windows have gone.
    return tag::is_one_sided(tag) ? windows_ == nullptr || windows_->receive(from, tag, message)
                                  : pipeline_.receive(from, tag, message);
}

void Transport::receive(Peer& from, Tag tag, Bytes message) noexcept {
    ++arrivals_;
    if (tag::is_ours(tag)) {
        protocol_steps_ += tag != tag::eager ? 1 : 0;
        if (!from.lost && !pass_on(from, tag, message)) [[unlikely]] {
            reject(from, tag, message);
        }
    } else if (services_.in_background || has_postponed_) [[unlikely]] {
        hold_message(from, tag, message);
    } else {
        unlocked([&] { callbacks_.receive(from, tag, message); });
    }
}

void Transport::reject(Peer& from, Tag tag, Bytes message) noexcept {
    lose(from, {"bad-message", {std::to_string(tag), std::to_string(message.size())}});
}

void Transport::lose(Peer& peer, Notice why) noexcept {
    if (!peer.lost) {
        peer.lost = true;
        peer.ring = nullptr;
        peer.inbound = nullptr;
        unreported_.emplace(&peer, std::move(why));
        if (!peer.left) {
            report_loss(peer);
        }
        pipeline_.abandon(peer);
        for_each_protocol([&](Protocol& protocol) { protocol.on_loss(peer); });
    }
}

void Transport::report_loss(Peer& peer) noexcept {
    if (auto entry = unreported_.extract(&peer)) {
        failures_.push_back({std::move(entry.mapped()), &peer});
    }
}

void Transport::fall_back(const std::string& reason) noexcept {
    if (services_.counters.count_fallback(reason) == 1) {
        log("staging in place of " + reason);
    }
}

void Transport::fail(Notice why) noexcept {
    failures_.push_back({std::move(why), nullptr});
}

}  // namespace vrdma
