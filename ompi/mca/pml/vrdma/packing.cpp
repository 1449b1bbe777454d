#include "ompi/mca/pml/vrdma/packing.hpp"

#include <dlfcn.h>
#include <link.h>

#include "ompi/mca/pml/vrdma/payload.hpp"
#include "runtime/device_copies.hpp"

namespace vrdma::pml {
namespace {

/// The MPI_Pack or MPI_Unpack that this thread is in.
struct PackCall {
    const opal_convertor_t* convertor = nullptr;
    bool packs = false;
    std::optional<bool> is_done{};  // empty until its first block comes
};

thread_local PackCall pack_call;
AddressRange pack_code{};
AddressRange unpack_code{};

template <typename Function>
AddressRange code_of(Function* function) {
    Dl_info place{};
    void* symbol = nullptr;
    dladdr1(reinterpret_cast<void*>(function), &place, &symbol, RTLD_DL_SYMENT);
    const std::uint64_t start = to_wire(place.dli_saddr);
    return {start, start + (symbol != nullptr ? static_cast<ElfW(Sym)*>(symbol)->st_size : 0)};
}

void construct_convertor(opal_object_t* object) noexcept {
    opal_convertor_t_class.cls_construct(object);
    const void* caller = __builtin_return_address(0);
    if (pack_code.contains(caller) || unpack_code.contains(caller)) {
        pack_call = {reinterpret_cast<opal_convertor_t*>(object), pack_code.contains(caller)};
    }
}

void destruct_convertor(opal_object_t* object) noexcept {
    if (reinterpret_cast<opal_convertor_t*>(object) == pack_call.convertor) {
        pack_call = {};
    }
    opal_convertor_t_class.cls_destruct(object);
}

bool take_block(void* to, const void* from) noexcept {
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

/// Replaces a function in one of a class's lists of constructors or destructors, which end with
/// null.
void replace(opal_construct_t* list, opal_construct_t old, opal_construct_t fresh) {
    for (; list != nullptr && *list != nullptr; ++list) {
        *list = *list == old ? fresh : *list;
    }
}

}  // namespace

void start_packing_on_devices() {
    if (!mca::device_copies::is_accelerator()) {
        return;
    }
    pack_code = code_of(PMPI_Pack);
    unpack_code = code_of(PMPI_Unpack);
    opal_class_t& its_class = opal_convertor_t_class;
    opal_class_initialize(&its_class);
    replace(its_class.cls_construct_array, its_class.cls_construct, construct_convertor);
    replace(its_class.cls_destruct_array, its_class.cls_destruct, destruct_convertor);
    mca::device_copies::takes_block = take_block;
}

void stop_packing_on_devices() {
    if (std::exchange(mca::device_copies::takes_block, nullptr) != nullptr) {
        opal_class_t& its_class = opal_convertor_t_class;
        replace(its_class.cls_construct_array, construct_convertor, its_class.cls_construct);
        replace(its_class.cls_destruct_array, destruct_convertor, its_class.cls_destruct);
    }
}

}  // namespace vrdma::pml
