// Lets a rank accumulate into its own device window, which osc/rdma does with MPI's predefined
// operations, on the CPU. Until there is such a window, each call goes straight to the one below.
#include "runtime/component.hpp"

#include "ompi/mca/coll/vrdma/ompi.hpp"
#include "runtime/device_copies.hpp"
#include "runtime/layout.hpp"
#include "runtime/other_btls.hpp"
#include "runtime/runtime.hpp"

extern "C" __attribute__((visibility("default"))) ompi_op_base_component_t mca_op_vrdma_component;

namespace vrdma::op {
namespace {

/// Open MPI frees it with free(). It keeps the modules below for good.
struct Module : ompi_op_base_module_t {
    ompi_op_base_op_fns_t below;
};

void reduce(const void* in, void* in_out, int* count, ompi_datatype_t** type,
            ompi_op_base_module_t* module) noexcept {
    const ompi_op_base_op_fns_t& below = static_cast<Module*>(module)->below;
    const ompi_datatype_t* element =
        ompi_datatype_is_predefined(*type) != 0
            ? *type
            : ompi_datatype_get_single_predefined_type_from_args(*type);
    const int index = ompi_op_ddt_map[element->id];
    if (mca::runtime == nullptr || !mca::runtime->has_device_window || !ompi::is_on_device(in_out))
        [[likely]] {
        below.fns[index](in, in_out, count, type, below.modules[index]);
        return;
    }
    // The last element's padding may lie outside the window.
    const std::size_t extent = element->super.ub - element->super.lb;
    const std::size_t size = (*count - 1) * extent + element->super.true_ub;
    std::vector<std::byte> words(*count * extent);
    mca::device_copies::copy(words.data(), in_out, size);
    below.fns[index](in, words.data(), count, type, below.modules[index]);
    mca::device_copies::copy(in_out, words.data(), size);
}

int enable(ompi_op_base_module_t* module, ompi_op_t* op) noexcept {
    const ompi_op_base_op_fns_t& below = static_cast<Module*>(module)->below = op->o_func.intrinsic;
    for (int index = 0; index < OMPI_OP_BASE_TYPE_MAX; ++index) {
        if (below.fns[index] != nullptr) {
            module->opm_fns[index] = reduce;
            ompi::retain(below.modules[index]);
        }
    }
    return OMPI_SUCCESS;
}

ompi_op_base_component_t describe() noexcept {
    ompi_op_base_component_t component{};
    component.opc_version = mca::describe("ompi", "op", 1, 0);
    component.opc_version.mca_register_component_params = []() -> int {
        return mca::check_layout() ? OPAL_ERR_NOT_AVAILABLE : OPAL_SUCCESS;
    };
    component.opc_init_query = [](bool, bool) -> int {
        const std::array classes{
            mca::Class{ompi_op_base_module_t_class, sizeof(ompi_op_base_module_t)},
            mca::Class{ompi_op_t_class, sizeof(ompi_op_t)}};
        return ompi::has_accelerator() && mca::is_wanted() && mca::device_copies::load() &&
                       mca::layout_suits("op/vrdma", classes)
                   ? OMPI_SUCCESS
                   : OMPI_ERR_NOT_AVAILABLE;
    };
    component.opc_op_query = [](ompi_op_t*, int* priority) -> ompi_op_base_module_t* {
        *priority = 100;
        auto* module = ompi::make_object<Module>(ompi_op_base_module_t_class);
        module->opm_enable = enable;
        return module;
    };
    return component;
}

}  // namespace
}  // namespace vrdma::op

ompi_op_base_component_t mca_op_vrdma_component = vrdma::op::describe();
