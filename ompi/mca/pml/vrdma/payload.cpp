#include "ompi/mca/pml/vrdma/payload.hpp"

#include "runtime/device_copies.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::pml {
namespace {

/// Sets the payload's device. False unless all of it is the host's, or all is in one CUDA context.
/// Open MPI asks only where a buffer's base is, which need not be in the buffer at all.
bool locate(Payload& payload, const Buffer& buffer) {
    Transport& transport = mca::runtime->transport;
    const bool on_device = !buffer.starts_on_host();
    payload.device = on_device ? transport.locate(buffer.bytes().data()) : nullptr;
    bool is_in_one_place = !on_device || payload.device != nullptr;
    if (buffer.base == MPI_BOTTOM && payload.layout != nullptr) {
        const auto check = [&](std::uint64_t address, std::size_t /*width*/, std::size_t height,
                               std::ptrdiff_t stride) {
            for (; height > 0 && is_in_one_place; --height, address += stride) {
                is_in_one_place = on_device ? transport.locate(from_wire(address)) == payload.device
                                            : !ompi::is_on_device(from_wire(address));
            }
        };
        payload.layout->walk(0, 0, payload.size, check);
    }
    return is_in_one_place;
}

/// With Open MPI's own copies.
void convert(const Buffer& buffer, std::span<std::byte> packed, bool packs) {
    opal_convertor_t convertor;
    OBJ_CONSTRUCT(&convertor, opal_convertor_t);  // NOLINT: Open MPI's macro
    const auto prepare =
        packs ? opal_convertor_copy_and_prepare_for_send : opal_convertor_copy_and_prepare_for_recv;
    prepare(opal_proc_local_get()->proc_convertor, &buffer.type->super, buffer.count, buffer.base,
            0, &convertor);
    convertor.flags |= ompi::on_device_flag;
    if (packs) {
        ompi::pack(convertor, packed.data(), packed.size());
    } else {
        ompi::unpack(convertor, packed.data(), packed.size());
    }
    OBJ_DESTRUCT(&convertor);  // NOLINT
}

}  // namespace

Payload Lease::open(const Buffer& buffer, bool for_sending) noexcept {
    assert(!is_open_ && buffer.size() > 0);
    is_open_ = true;
    ompi::retain(buffer.type);
    Payload payload = buffer.host_payload();
    if (!Buffer::may_be_on_device || locate(payload, buffer)) {
        return payload;
    }
    shadow_.resize(payload.size);
    if (for_sending) {
        convert(buffer, shadow_, true);
    }
    return {shadow_.data(), shadow_.size()};
}

void Lease::close(const Buffer& buffer, std::size_t received) noexcept {
    if (!shadow_.empty()) {
        if (received > 0) {
            convert(buffer, std::span(shadow_).first(received), false);
        }
        shadow_ = std::vector<std::byte>();
    }
    is_open_ = false;
    ompi::release(buffer.type);
}

void pack_now(const Payload& payload, std::byte* to) noexcept {
    if (payload.device == nullptr) {
        payload.pack(0, {to, payload.size});
        return;
    }
    Blocks blocks;
    payload.plan(blocks, 0, {to, payload.size}, true);
    mca::device_copies::copy_blocks(blocks);
}

}  // namespace vrdma::pml
