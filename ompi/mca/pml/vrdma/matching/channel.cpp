#include "matching/channel.hpp"

namespace vrdma::matching {
namespace {

/// Returns how many bytes of the piece it took.
std::size_t fill(std::byte* room, Bytes header, Piece piece) {
    if (piece.payload.packer == nullptr || piece.size == 0) {
        RingWriter::fill(room, header, {piece.payload.data + piece.offset, piece.size});
        return piece.size;
    }
    const std::size_t size = piece.payload.packer->pack({room + header.size(), piece.size});
    copy_bytes(room, header);
    return size;
}

}  // namespace

std::optional<std::size_t> Channel::write(Peer& peer, Tag tag, Bytes header,
                                          Piece piece) const noexcept {
    std::byte* room = Outbox::reserve(peer, header.size() + piece.size);
    if (room == nullptr) {
        return std::nullopt;
    }
    const std::size_t size = fill(room, header, piece);
    Outbox::commit(peer, tag, header.size() + size);
    if (settings.trace) [[unlikely]] {
        trace(peer, true, tag, header, header.size() + size);
    }
    return size;
}

void Channel::post(Peer& peer, Tag tag, Bytes header, const Payload& payload) noexcept {
    const Piece all{payload, 0, payload.size};
    if (write(peer, tag, header, all)) {
        return;
    }
    fill(transport.outbox().queue(peer, tag, header.size() + all.size), header, all);
    if (settings.trace) [[unlikely]] {
        trace(peer, true, tag, header, header.size() + all.size);
    }
}

Memory& Channel::register_buffer(Peer& peer, const Payload& payload, std::size_t size,
                                 Access access) const noexcept {
    BufferFacts facts{payload.layout()};
    if (DeviceData* data = payload.cuda()) {
        facts.device = data->context;
        facts.kernel_event = std::exchange(data->kernel_event, nullptr);
    }
    return transport.register_memory(
        &peer, facts.layout != nullptr ? facts.layout->first_byte() : payload.data, size, access,
        &facts);
}

void Channel::trace(const Peer& peer, bool outward, Tag tag, Bytes message,
                    std::size_t size) const {
    const auto envelope = tag <= tag::rts ? decode_front<Envelope>(message) : std::nullopt;
    transport.services().listener.trace(
        peer, std::string(outward ? "sends " : "gets ") + name_of(tag) + " (" +
                  (envelope ? "tag " + std::to_string(envelope->tag) + ", " : "") +
                  std::to_string(size) + (outward ? " bytes) to" : " bytes) from"));
}

}  // namespace vrdma::matching
