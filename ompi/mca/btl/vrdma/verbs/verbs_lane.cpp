#include "verbs/verbs_lane.hpp"

#include "verbs/affinity.hpp"
#include "verbs/work.hpp"

namespace vrdma::verbs {

std::unique_ptr<VerbsLane> VerbsLane::open(const Services& services, std::vector<Port> ports) {
    std::string names;
    for (const Port& port : ports) {
        names += (names.empty() ? "" : ", ") + port.name;
    }
    const Budget budget(services.settings, ports.size());
    try {
        return std::unique_ptr<VerbsLane>(new VerbsLane(services, std::move(ports), budget));
    } catch (const std::system_error& error) {
        // With a limit of 0, the kernel says that locking is not permitted.
        if (error.code() == std::errc::not_enough_memory ||
            error.code() == std::errc::operation_not_permitted) {
            budget.refuse(names);
        }
        throw Error({"no-verbs", {names, error.what()}});
    }
}

VerbsLane::VerbsLane(const Services& services, std::vector<Port> ports, const Budget& budget)
    : Lane("verbs", services.counters.verbs, true),
      services_(services),
      rails_(services, std::move(ports), budget),
      send_buffers_(services.registry, budget.packet_size(), Access::local_read),
      outbound_(services.registry, budget.bounce_buffers(Access::remote_read)),
      inbound_(services.registry, budget.bounce_buffers(Access::local_write)),
      stock_(services.registry),
      connector_(services, rails_) {
    // With these, any message can move even when the program's buffers hold all other locked
    // memory.
    send_buffers_.prime();
    outbound_.grow();
    inbound_.grow();
}

Remote* VerbsLane::peer(PeerId id, const Card& card) {
    if (routes_between(connector_.card(), card, true).empty()) {
        return nullptr;
    }
    return &peers_.try_emplace(id, *this, id, card).first->second;
}

std::uint8_t VerbsLane::atomic_rail() noexcept {
    read_news();
    const auto cost = [](const Rail& rail) {
        return std::tuple(!rail.port.has_atomics() || rail.gone, rail.down || rail.warned,
                          -rail.port.speed(), rail.distance);
    };
    const Rail& best = *std::ranges::min_element(rails_, {}, cost);
    return std::get<0>(cost(best)) ? 0 : best.index + 1;
}

std::optional<std::uint8_t> VerbsLane::far_rails(const std::string& gpu) {
    unsigned far = 0;
    for (const Rail& rail : rails_) {
        far |= is_far_from(*rail.port.context->device, gpu) ? 1U << rail.index : 0;
    }
    return far + 1 == 1U << rails_.size() ? std::nullopt : std::optional<std::uint8_t>(far);
}

Conversation& VerbsLane::conversation(Remote& remote) noexcept {
    if (!remote.talk) {
        remote.talk = std::make_unique<Conversation>(
            Paths(rails_, card(), remote.card, services_.me < remote.id), stock_);
    }
    return *remote.talk;
}

Conversation* VerbsLane::talk_to(Remote& remote) noexcept {
    if (!remote.talk && !remote.left) [[unlikely]] {
        conversation(remote);
        connector_.connect(remote.id, remote.card);
    }
    return remote.left ? nullptr : remote.talk.get();
}

std::byte* VerbsLane::reserve(Peer& peer, std::size_t size) noexcept {
    Conversation* talk = talk_to(static_cast<Remote&>(peer));
    if (talk == nullptr || !talk->messages.has_room()) {
        return nullptr;
    }
    reserved_ = send_buffers_.take(sizeof(PacketHeader) + size);
    if (reserved_ == nullptr && !talk->messages.awaits_acknowledgement()) [[unlikely]] {
        if (talk->spare == nullptr) {
            const std::size_t largest = sizeof(PacketHeader) + services_.settings.max_message;
            talk->spare = std::make_unique<cuda_reg::Pool>(
                services_.registry, cuda_reg::Pool::Shape{largest, 1, 1, Access::local_read});
        }
        reserved_ = talk->spare->take();
    }
    return reserved_ != nullptr ? reserved_->data + sizeof(PacketHeader) : nullptr;
}

void VerbsLane::commit(Peer& peer, Tag tag, std::size_t size) noexcept {
    auto& remote = static_cast<Remote&>(peer);
    remote.talk->messages.send(*reserved_, tag, size);
    watch(remote);
}

void VerbsLane::start(Peer& peer, Copy& copy) noexcept {
    auto& remote = static_cast<Remote&>(peer);
    if (copy.direction == Direction::atomic && connector_.has_news()) {
        read_news();  // one that is posted to a dead connection cannot be told from one that ran
    }
    Conversation* talk = talk_to(remote);
    if (talk == nullptr) {
        probe(remote);
        copy.finish(Result::failed);
        return;
    }
    if (!talk->watched && talk->paths.size() > 1) {
        steer(*talk);  // a rest may have ended
    }
    talk->rdma.add(copy);
    watch(remote);
}

bool VerbsLane::flush(Peer& peer) noexcept {
    const auto& talk = static_cast<Remote&>(peer).talk;
    return !talk || (talk->messages.flush() && talk->rdma.idle());
}

int VerbsLane::progress() noexcept {
    if (connector_.has_news()) [[unlikely]] {
        read_news();
    }
    int count = 0;
    if (!holders_.empty()) {  // a job on one node pays for no polling
        for (Rail& rail : rails_) {
            count += poll(rail);
        }
    }
    if (!(watched_.empty() && retired_.empty()) && upkeep_ticker_.due()) {
        upkeep();
    }
    return count;
}

int VerbsLane::poll(Rail& rail) noexcept {
    int count = 0;
    while (!rail.gone.load(std::memory_order_relaxed) && (count == 0 || rail.has_batch())) {
        const ibv_wc* completion = rail.next_completion();
        if (completion == nullptr) {
            if (rail.poll_failed()) [[unlikely]] {
                break_down(rail, "ibv_poll_cq failed");
            }
            break;
        }
        ++rail.counters.completions;
        complete(rail, ibv_wc(*completion));
        ++count;
    }
    return count;
}

VerbsLane::Holder* VerbsLane::holder_of(const Rail& rail, std::uint32_t qp) noexcept {
    auto found = holders_.find(qp_key(rail, qp));
    if (found == holders_.end()) [[unlikely]] {
        read_news();  // the peer was quicker than our look at the news
        found = holders_.find(qp_key(rail, qp));
    }
    return found != holders_.end() ? &found->second : nullptr;
}

void VerbsLane::complete(Rail& rail, const ibv_wc& completion) noexcept {
    const Holder* holder = holder_of(rail, completion.qp_num);
    const Work kind = work_kind(completion.wr_id);
    const std::uint64_t number = work_number(completion.wr_id);
    if (holder != nullptr) {
        Remote& remote = *holder->remote;
        Connection& connection = *holder->connection;
        if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
            on_failure(remote, connection, completion.status);
        } else if (kind == Work::receive) {
            receive(remote, completion.imm_data,
                    Bytes(rail.receives->buffer(number), completion.byte_len));
        } else if (kind == Work::send) {
            connection.completed = static_cast<std::uint32_t>(number);
            remote.talk->messages.post_packets();
        }
        if (kind == Work::rdma) {
            complete_rdma(remote, connection, completion.status);
        }
    }
    if (kind == Work::receive && rail.receives->recycle(number) != 0) [[unlikely]] {
        break_down(rail, "ibv_post_srq_recv failed");
    }
}

void VerbsLane::complete_rdma(Remote& remote, Connection& connection,
                              ibv_wc_status status) noexcept {
    if (!remote.talk->rdma.on_completion(connection, status)) [[unlikely]] {
        const Path& path = remote.talk->paths[connection.route];
        // The peer may be in good health, so it is named but not blamed.
        services_.listener.fail(
            {"atomic-lost", {name_of(path), ibv_wc_status_str(status)}, remote.id});
    }
}

void VerbsLane::receive(Remote& remote, std::uint32_t immediate, Bytes packet) noexcept {
    MessageQueue& messages = remote.talk->messages;
    const MessageQueue::Arrival arrival = messages.on_packet(immediate, packet);
    if (arrival == MessageQueue::Arrival::acknowledgement) {
        return;
    }
    if (arrival == MessageQueue::Arrival::nonsense) [[unlikely]] {
        give_up(remote, "it sent a packet out of sequence");
        return;
    }
    if (arrival == MessageQueue::Arrival::duplicate) [[unlikely]] {
        ++services_.counters.duplicates;
    } else {
        services_.listener.receive(remote, Tag(packet[offsetof(PacketHeader, tag)]),
                                   packet.subspan(sizeof(PacketHeader)));
    }
    if (!remote.left) {  // or a nested call may have ended the conversation
        if (messages.owes_much()) {
            messages.acknowledge();
        }
        watch(remote);
    }
}

}  // namespace vrdma::verbs
