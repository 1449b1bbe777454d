#include "ompi/mca/pml/vrdma/packing.hpp"

#include "ompi/mca/pml/vrdma/payload.hpp"
#include "patches/pack_calls.hpp"
#include "runtime/device_copies.hpp"

namespace vrdma::pml {
namespace {

bool take_block(void* to, const void* from) noexcept {
    patches::PackCall& pack_call = patches::this_pack_call();
    const opal_convertor_t* convertor = pack_call.convertor;
    if (convertor != nullptr && !pack_call.is_done) {
        auto* type =
            reinterpret_cast<ompi_datatype_t*>(const_cast<opal_datatype_t*>(convertor->pDesc));
        const Buffer buffer{convertor->pBaseBuf, convertor->count, type};
        const std::optional<Payload> payload =
            buffer.has_gaps() ? payload_of(buffer) : std::nullopt;
        pack_call.is_done = payload && payload->device != nullptr;
        if (*pack_call.is_done) {
            mca::device_copies::move_packed(
                *payload, static_cast<std::byte*>(pack_call.packs ? to : const_cast<void*>(from)),
                pack_call.packs);
        }
    }
    return pack_call.is_done.value_or(false);
}

}  // namespace

void start_packing_on_devices() {
    if (mca::device_copies::is_accelerator()) {
        patches::start_watching_pack_calls();
        mca::device_copies::takes_block = take_block;
    }
}

void stop_packing_on_devices() {
    if (std::exchange(mca::device_copies::takes_block, nullptr) != nullptr) {
        patches::stop_watching_pack_calls();
    }
}

}  // namespace vrdma::pml
