#include "matching/channel.hpp"

namespace vrdma::matching {

void Channel::post(Peer& peer, Tag tag, Bytes header, const Payload& payload) const noexcept {
    transport.outbox().post(peer, tag, header, payload);
    if (settings.trace) [[unlikely]] {
        trace(peer, true, tag, header, header.size() + payload.size);
    }
}

void Channel::trace(const Peer& peer, bool outward, Tag tag, Bytes message,
                    std::size_t size) const {
    const auto envelope =
        tag <= tag::rts || tag == tag::pushed ? decode_front<Envelope>(message) : std::nullopt;
    transport.services().listener.trace(
        peer, std::string(outward ? "sends " : "gets ") + name_of(tag) + " (" +
                  (envelope ? "tag " + std::to_string(envelope->tag) + ", " : "") +
                  std::to_string(size) + (outward ? " bytes) to" : " bytes) from"));
}

}  // namespace vrdma::matching
