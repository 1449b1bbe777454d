// Open MPI 5's accelerator, on cuda_reg: with it, a build without CUDA takes device buffers. In a
// CUDA-aware build it takes the place of Open MPI's own, which ties itself to the first context
// that it sees. It lies in the BTL's library, and serves only jobs that named vrdma.
#include "openmpi/component.hpp"

#include "memory/mappings.hpp"
#include "openmpi/layout.hpp"
#include "openmpi/other_btls.hpp"
#include "parsing/text.hpp"
#include "patches/selection.hpp"
#include "runtime/device_copies.hpp"

// Open MPI 4.1 lacks these symbols. They are weak so that the plugin still loads there, and can say
// that it was built for another series.
#pragma weak opal_accelerator_base_framework
#pragma weak opal_accelerator_stream_t_class
#pragma weak opal_accelerator_event_t_class

extern "C" __attribute__((visibility("default")))
opal_accelerator_base_component_t mca_accelerator_vrdma_component;

namespace vrdma::accelerator {
namespace {

namespace copies = mca::device_copies;

opal_accelerator_base_module_t module;
AddressRange datatype_engine{};  // the code of the library that has it

/// opal_cuda_support does not count. It is the switch of Open MPI's own accelerator, and some
/// distributions turn it off for fear of a missing driver.
bool is_of_use() {
    const char* named = opal_accelerator_base_framework.framework_selection;
    const bool is_open_choice = named == nullptr || named[0] == '\0';
    return (is_open_choice ? mca::is_wanted() && !mca::is_named("smcuda")
                           : std::string_view(named).starts_with("vrdma")) &&
           parsing::parse_switch(mca::peek("opal", "btl", "vrdma", "cuda_copies", "1"))
               .value_or(true) &&
           copies::load();
}

/// Two accelerators that both start are an error, so the others must not be opened.
int register_component() noexcept {
    if (mca::check_layout() || !is_of_use()) {
        return OPAL_ERR_NOT_AVAILABLE;
    }
    patches::select_for(opal_accelerator_base_framework, "vrdma,null");
    return OPAL_SUCCESS;
}

int check_address(const void* address, int* device, std::uint64_t* flags) noexcept {
    *flags = 0;
    // To the datatype engine a null address is MPI_BOTTOM. To other callers it is no buffer at all.
    if (address == nullptr) {
        *device = MCA_ACCELERATOR_NO_DEVICE_ID;
        return datatype_engine.contains(__builtin_return_address(0)) &&
                       copies::bottom_may_be_on_device()
                   ? 1
                   : 0;
    }
    const std::optional<int> ordinal = copies::device_of(address);
    *device = ordinal.value_or(MCA_ACCELERATOR_NO_DEVICE_ID);
    return ordinal ? 1 : 0;
}

template <auto& function>
int copy(int /*to_device*/, int /*from_device*/, void* to, const void* from, std::size_t size,
         opal_accelerator_transfer_type_t /*type*/) noexcept {
    function(to, from, size);
    return OPAL_SUCCESS;
}

opal_accelerator_base_module_t* init() noexcept {
    // Calls that only smcuda and other transports need are refused.
    const auto refuse = [](auto... /*arguments*/) -> int { return OPAL_ERR_NOT_SUPPORTED; };
    const auto succeed = [](auto... /*arguments*/) -> int { return OPAL_SUCCESS; };
    datatype_engine = code_around(reinterpret_cast<const void*>(opal_convertor_prepare_for_send));
    module.check_addr = check_address;
    module.mem_copy = copy<copies::copy>;
    module.mem_move = copy<copies::move>;
    // ob1 makes streams and events as it starts, and uses them with smcuda alone.
    module.create_stream = [](int, opal_accelerator_stream_t** stream) -> int {
        *stream = OBJ_NEW(opal_accelerator_stream_t);  // NOLINT: Open MPI's macro
        return OPAL_SUCCESS;
    };
    module.create_event = [](int, opal_accelerator_event_t** event, auto... /*for_ipc*/) -> int {
        *event = OBJ_NEW(opal_accelerator_event_t);  // NOLINT
        return OPAL_SUCCESS;
    };
    module.record_event = refuse;
    module.query_event = refuse;
    module.mem_copy_async = refuse;
    module.mem_alloc = refuse;
    module.mem_release = refuse;
    module.get_address_range = refuse;
    module.get_device = refuse;
    module.get_device_pci_attr = refuse;
    module.device_can_access_peer = refuse;
    module.get_buffer_id = refuse;
    ompi::fill_newer_entries(module, refuse);
    // File I/O registers its buffers only to make copies faster, so doing nothing is correct.
    module.host_register = succeed;
    module.host_unregister = succeed;
    return &module;
}

opal_accelerator_base_component_t describe() noexcept {
    opal_accelerator_base_component_t component{};
    component.base_version = mca::describe("opal", "accelerator", 1, 0);
    component.base_version.mca_register_component_params = register_component;
    component.accelerator_init = init;
    component.accelerator_finalize = [](opal_accelerator_base_module_t*) {};
    return component;
}

}  // namespace
}  // namespace vrdma::accelerator

opal_accelerator_base_component_t mca_accelerator_vrdma_component = vrdma::accelerator::describe();
