// The module's messages: descriptors, sending and delivery.
#include <algorithm>

#include "ompi/mca/btl/vrdma/module.hpp"
#include "openmpi/trace.hpp"
#include "runtime/device_copies.hpp"

namespace vrdma::btl {
namespace {

/// With this, ob1 tells a sender its own index for a session's communicator, as a shortcut.
constexpr Tag ob1_index_tag = MCA_BTL_TAG_PML + 10;

Descriptor& descriptor_of(mca_btl_base_descriptor_t* descriptor) {
    return *static_cast<Descriptor*>(descriptor);
}

std::byte* next_byte(const opal_convertor_t& convertor) {
    void* position = nullptr;
    opal_convertor_get_current_pointer(&convertor, &position);
    return static_cast<std::byte*>(position);
}

/// The bytes of a convertor of plain host memory. With a size of 0, the convertor is not looked at.
Bytes payload(const opal_convertor_t* convertor, std::size_t size) {
    return {size > 0 ? next_byte(*convertor) : nullptr, size};
}

mca_btl_base_descriptor_t* alloc(mca_btl_base_module_t* /*module*/,
                                 mca_btl_base_endpoint_t* /*endpoint*/, std::uint8_t /*order*/,
                                 std::size_t size, std::uint32_t flags) noexcept {
    if (size > state->max_message) {
        return nullptr;
    }
    auto& descriptor = state->take<Descriptor>();
    runtime->for_btl.allocate_buffer(descriptor, size);
    descriptor.segments[0].seg_addr.pval = descriptor.data;
    descriptor.segments[0].seg_len = size;
    descriptor.des_segments = descriptor.segments.data();
    descriptor.des_segment_count = 1;
    descriptor.des_cbfunc = nullptr;
    descriptor.des_flags = flags;
    descriptor.order = MCA_BTL_NO_ORDER;
    return &descriptor;
}

int free_descriptor(mca_btl_base_module_t* /*module*/, mca_btl_base_descriptor_t* base) noexcept {
    runtime->for_btl.release_buffer(descriptor_of(base));
    state->give(descriptor_of(base));
    return OPAL_SUCCESS;
}

mca_btl_base_descriptor_t* prepare_src(mca_btl_base_module_t* self,
                                       mca_btl_base_endpoint_t* endpoint,
                                       opal_convertor_t* convertor, std::uint8_t order,
                                       std::size_t reserve, std::size_t* size,
                                       std::uint32_t flags) noexcept {
    if (reserve > peer_of(endpoint).max_message) {
        return nullptr;
    }
    *size = std::min(*size, peer_of(endpoint).max_message - reserve);
    const bool in_place = *size == 0 || ompi::is_plain_host_memory(*convertor);
    Descriptor& descriptor =
        descriptor_of(alloc(self, endpoint, order, reserve + (in_place ? 0 : *size), flags));
    if (!in_place) {
        std::byte* const room = descriptor.data + reserve;
        *size = ompi::is_on_device(*convertor) ? mca::device_copies::pack(*convertor, room, *size)
                                               : ompi::pack(*convertor, room, *size);
        descriptor.segments[0].seg_len = reserve + *size;
    } else if (*size > 0) {
        descriptor.tail = {next_byte(*convertor), *size};
        descriptor.segments[1].seg_addr.pval = next_byte(*convertor);
        descriptor.segments[1].seg_len = *size;
        descriptor.des_segment_count = 2;
    }
    return &descriptor;
}

void complete(Descriptor& descriptor, bool call_back) {
    const bool ours = (descriptor.des_flags & MCA_BTL_DES_FLAGS_BTL_OWNERSHIP) != 0;
    if (call_back && descriptor.des_cbfunc != nullptr) {
        descriptor.des_cbfunc(
            &module, endpoint_of(descriptor.peer), &descriptor,
            descriptor.delivered || descriptor.is_optional ? OPAL_SUCCESS : OPAL_ERR_UNREACH);
    }
    if (ours) {
        free_descriptor(&module, &descriptor);
    }
}

int send(mca_btl_base_module_t* /*module*/, mca_btl_base_endpoint_t* endpoint,
         mca_btl_base_descriptor_t* base, mca_btl_base_tag_t tag) noexcept {
    Descriptor& descriptor = descriptor_of(base);
    descriptor.size = descriptor.segments[0].seg_len;
    descriptor.peer = &peer_of(endpoint);
    descriptor.tag = tag;
    descriptor.is_optional = tag == ob1_index_tag;
    if (state->traces) [[unlikely]] {
        mca::trace_send(*descriptor.peer, tag, {descriptor.data, descriptor.size},
                        descriptor.size + descriptor.tail.size());
    }
    if (!runtime->for_btl.send(descriptor)) {
        return 0;
    }
    complete(descriptor, (descriptor.des_flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK) != 0);
    return 1;
}

[[gnu::noinline]] int send_at_once(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint,
                                   opal_convertor_t* convertor, void* header,
                                   std::size_t header_size, std::size_t payload_size,
                                   std::uint8_t order, std::uint32_t flags, mca_btl_base_tag_t tag,
                                   mca_btl_base_descriptor_t** descriptor) noexcept {
    // With no payload, the convertor is null or not initialised.
    const bool plain = payload_size == 0 || ompi::is_plain_host_memory(*convertor);
    const std::size_t size = header_size + payload_size;
    // That copy waits for kernels, so it is not made under the transport's lock.
    if (!plain && ompi::is_on_device(*convertor) && size <= state->max_message) {
        Descriptor& own =
            descriptor_of(alloc(self, endpoint, order, size, MCA_BTL_DES_FLAGS_BTL_OWNERSHIP));
        std::memcpy(own.data, header, header_size);
        mca::device_copies::pack(*convertor, own.data + header_size, payload_size);
        send(self, endpoint, &own, tag);
        return OPAL_SUCCESS;
    }
    const Bytes head(static_cast<std::byte*>(header), header_size);
    const auto pack = [&](std::byte* room) {
        copy_bytes(room, head);
        ompi::pack(*convertor, room + header_size, payload_size);
    };
    Peer& peer = peer_of(endpoint);
    if (size <= state->max_message &&
        (plain ? runtime->for_btl.write(peer, tag, head, payload(convertor, payload_size))
               : runtime->for_btl.send_now(peer, tag, size, pack))) [[likely]] {
        if (state->traces) [[unlikely]] {
            mca::trace_send(peer, tag, head, size);
        }
        return OPAL_SUCCESS;
    }
    if (descriptor != nullptr) {  // ob1 fills it and calls send(), which queues it
        *descriptor = alloc(self, endpoint, order, size, flags);
    }
    return OPAL_ERR_OUT_OF_RESOURCE;
}

int sendi(mca_btl_base_module_t* self, mca_btl_base_endpoint_t* endpoint,
          opal_convertor_t* convertor, void* header, std::size_t header_size,
          std::size_t payload_size, std::uint8_t order, std::uint32_t flags, mca_btl_base_tag_t tag,
          mca_btl_base_descriptor_t** descriptor) noexcept {
    if (!state->traces && (payload_size == 0 || ompi::is_plain_host_memory(*convertor)) &&
        runtime->for_btl.try_send(peer_of(endpoint), tag,
                                  {static_cast<std::byte*>(header), header_size},
                                  payload(convertor, payload_size))) {
        return OPAL_SUCCESS;
    }
    return send_at_once(self, endpoint, convertor, header, header_size, payload_size, order, flags,
                        tag, descriptor);
}

void deliver(Peer& from, Tag tag, Bytes message) {
    mca_btl_base_segment_t segment;
    segment.seg_addr.pval = const_cast<std::byte*>(message.data());
    segment.seg_len = message.size();
    ompi::deliver(&module, endpoint_of(&from), tag, segment);
}

bool is_awaited(Tag tag) {
    return tag < MCA_BTL_TAG_MAX && mca_btl_base_active_message_trigger[tag].cbfunc != nullptr;
}

[[gnu::noinline]] void deliver_with_care(Peer& from, Tag tag, Bytes message) {
    if (!is_awaited(tag)) {
        runtime->fail({"bad-message", {std::to_string(tag), std::to_string(message.size())}},
                      &from);
        return;
    }
    if (state->traces) {
        mca::trace_arrival(from, tag, message);
    }
    deliver(from, tag, message);
}

}  // namespace

void prepare_sends() {
    module.btl_flags |= MCA_BTL_FLAGS_SEND;
    module.btl_eager_limit = Settings().max_message;
    module.btl_rndv_eager_limit = module.btl_eager_limit;
    module.btl_max_send_size = module.btl_eager_limit;
    module.btl_alloc = alloc;
    module.btl_free = free_descriptor;
    module.btl_prepare_src = prepare_src;
    module.btl_send = send;
    module.btl_sendi = sendi;
}

void State::sent(Fragment& fragment) noexcept {
    complete(static_cast<Descriptor&>(fragment), true);
}

void State::receive(Peer& from, Tag tag, Bytes message) noexcept {
    if (is_awaited(tag) && !traces) [[likely]] {
        deliver(from, tag, message);
    } else {
        deliver_with_care(from, tag, message);
    }
}

}  // namespace vrdma::btl
