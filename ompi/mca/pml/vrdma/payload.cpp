#include "ompi/mca/pml/vrdma/payload.hpp"

#include "runtime/device_copies.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::pml {

Payload::Payload() {
    OBJ_CONSTRUCT(&convertor_, opal_convertor_t);  // NOLINT: Open MPI's macro
}

Payload::~Payload() {
    OBJ_DESTRUCT(&convertor_);  // NOLINT
}

matching::Payload Payload::open(const Buffer& buffer, bool for_sending) noexcept {
    assert(type_ == nullptr && buffer.size() > 0);
    type_ = buffer.type;
    ompi::retain(type_);
    const opal_convertor_t* local = opal_proc_local_get()->proc_convertor;
    if (for_sending) {
        opal_convertor_copy_and_prepare_for_send(local, &type_->super, buffer.count, buffer.base, 0,
                                                 &convertor_);
    } else {
        opal_convertor_copy_and_prepare_for_recv(local, &type_->super, buffer.count, buffer.base, 0,
                                                 &convertor_);
    }
    const bool on_device = locate(buffer);
    ompi::set_on_device(convertor_, on_device);
    const bool reachable = device.context != nullptr && !buffer.has_gaps();
    return {reachable ? buffer.bytes().data() : nullptr, buffer.size(), this, on_device};
}

/// Open MPI asks only where the buffer's base is, which need not be in the buffer at all.
/// Only Open MPI's own copies can reach another maker's device, or blocks that lie in several
/// places.
bool Payload::locate(const Buffer& buffer) noexcept {
    device.context = nullptr;
    if (!may_be_on_device_) {
        return false;
    }
    Transport& transport = mca::runtime->transport;
    bool on_device = ompi::is_on_device(buffer.bytes().data());
    device.context = on_device ? transport.locate(buffer.bytes().data()) : nullptr;
    if (buffer.base == MPI_BOTTOM && buffer.has_gaps()) {
        ompi::walk(convertor_, [&](std::byte* block, std::size_t /*size*/) {
            on_device = on_device || ompi::is_on_device(block);
            if (device.context != nullptr && transport.locate(block) != device.context) {
                device.context = nullptr;
            }
        });
    }
    return on_device;
}

void Payload::close() noexcept {
    layout_.clear();
    opal_convertor_cleanup(&convertor_);
    ompi::release(std::exchange(type_, nullptr));
}

const Layout& Payload::layout() noexcept {
    if (layout_.empty()) {
        ompi::walk(convertor_,
                   [this](std::byte* block, std::size_t size) { layout_.add(block, size); });
    }
    return layout_;
}

std::size_t Payload::pack(std::span<std::byte> room) noexcept {
    return device.context != nullptr
               ? mca::device_copies::pack(convertor_, room.data(), room.size())
               : ompi::pack(convertor_, room.data(), room.size());
}

void Payload::unpack(Bytes data) noexcept {
    if (!data.empty()) {
        ompi::unpack(convertor_, data.data(), data.size());
    }
}

}  // namespace vrdma::pml
