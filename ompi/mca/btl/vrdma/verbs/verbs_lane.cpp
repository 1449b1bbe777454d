#include "verbs/verbs_lane.hpp"

#include "verbs/work.hpp"

namespace vrdma::verbs {
namespace {

std::size_t packet_size(const Settings& settings) {
    return sizeof(PacketHeader) + settings.max_message;
}

}  // namespace

std::unique_ptr<VerbsLane> VerbsLane::open(const Services& services, std::vector<Port> ports) {
    std::string names;
    for (const Port& port : ports) {
        names += (names.empty() ? "" : ", ") + port.name;
    }
    try {
        return std::unique_ptr<VerbsLane>(new VerbsLane(services, std::move(ports)));
    } catch (const std::system_error& error) {
        const std::size_t limit = memlock_limit();
        const std::string limit_text =
            limit == SIZE_MAX ? "unlimited" : std::to_string(limit >> 10U) + " KiB";
        if (services.settings.receive_buffers && error.code() == std::errc::not_enough_memory) {
            throw BadParameter("receive_buffers",
                               std::to_string(*services.settings.receive_buffers),
                               "auto, or as many as can be locked: ulimit -l is " + limit_text +
                                   ", and each takes " +
                                   std::to_string(packet_size(services.settings)) + " bytes");
        }
        throw Error({"no-verbs", {names, error.what(), limit_text}});
    }
}

VerbsLane::VerbsLane(const Services& services, std::vector<Port> ports)
    : Lane("verbs", services.counters.verbs, true),
      services_(services),
      rails_(services, std::move(ports), packet_size(services.settings)),
      send_buffers_(services.registry, packet_size(services.settings), Access::local_read),
      outbound_(services.registry, bounce_shape(services.settings, Access::remote_read)),
      inbound_(services.registry, bounce_shape(services.settings, Access::local_write)),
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

Conversation& VerbsLane::talk_to(Remote& remote) noexcept {
    if (!remote.talk) [[unlikely]] {
        remote.talk = std::make_unique<Conversation>();
        connector_.connect(remote.id, remote.card, 0);
    }
    return *remote.talk;
}

std::byte* VerbsLane::reserve(Peer& peer, std::size_t size) noexcept {
    if (!talk_to(static_cast<Remote&>(peer)).messages.has_room()) {
        return nullptr;
    }
    reserved_ = send_buffers_.take(sizeof(PacketHeader) + size);
    return reserved_ != nullptr ? reserved_->data + sizeof(PacketHeader) : nullptr;
}

void VerbsLane::commit(Peer& peer, Tag tag, std::size_t size) noexcept {
    auto& remote = static_cast<Remote&>(peer);
    remote.talk->messages.send(*reserved_, tag, size);
    watch(remote);
}

void VerbsLane::start(Peer& peer, Copy& copy) noexcept {
    auto& remote = static_cast<Remote&>(peer);
    if (talk_to(remote).left) {
        probe(remote);
    }
    remote.talk->rdma.add(copy);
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
    if (holders_.empty()) {
        return 0;  // a job on one node pays for no polling
    }
    int count = 0;
    for (Rail& rail : rails_) {
        do {
            const ibv_wc* completion = rail.next_completion();
            if (completion != nullptr) {
                complete(rail, ibv_wc(*completion));
                ++count;
            } else if (rail.poll_failed()) [[unlikely]] {
                break_down(rail, "ibv_poll_cq");
            }
        } while (rail.has_batch());
    }
    if (!(watched_.empty() && retired_.empty()) && upkeep_ticker_.due()) {
        upkeep();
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
        Conversation& talk = *remote.talk;
        const bool current = holder->connection == talk.connection.get();
        if (kind == Work::rdma) {
            talk.rdma.on_completion(rail, completion.status);
        }
        if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
            if (current) {
                reconnect(remote, ibv_wc_status_str(completion.status));
            }
        } else if (kind == Work::receive) {
            receive(remote, completion.imm_data,
                    Bytes(rail.receives->buffer(number), completion.byte_len));
        } else if (kind == Work::send && current) {
            talk.messages.on_sent(number);
        }
    }
    if (kind == Work::receive && rail.receives->recycle(number) != 0) [[unlikely]] {
        break_down(rail, "ibv_post_srq_recv");
    }
}

void VerbsLane::receive(Remote& remote, std::uint32_t immediate, Bytes packet) noexcept {
    MessageQueue& messages = remote.talk->messages;
    switch (messages.on_packet(immediate, packet)) {
        case MessageQueue::Arrival::fresh:
            services_.listener.receive(remote, Tag(packet[offsetof(PacketHeader, tag)]),
                                       packet.subspan(sizeof(PacketHeader)));
            break;
        case MessageQueue::Arrival::duplicate:
            ++services_.counters.duplicates;
            break;
        case MessageQueue::Arrival::acknowledgement:
            return;
        case MessageQueue::Arrival::nonsense:
            give_up(remote, "it sent a packet out of sequence");
            return;
    }
    if (messages.owes_much()) {
        messages.acknowledge();
    }
    watch(remote);
}

}  // namespace vrdma::verbs
