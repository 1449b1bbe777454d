// The symbol that Open MPI loads, and the steps by which it starts us.
#include "openmpi/component.hpp"
#include "cuda_reg/mca.hpp"
#include "ompi/mca/btl/vrdma/module.hpp"
#include "openmpi/layout.hpp"
#include "openmpi/messages.hpp"
#include "openmpi/other_btls.hpp"
#include "openmpi/parameters.hpp"
#include "openmpi/stray_parameters.hpp"
#include "runtime/device_copies.hpp"
#include "runtime/reporter.hpp"
#include "runtime/variables.hpp"

extern "C" __attribute__((visibility("default"))) mca_btl_base_component_t mca_btl_vrdma_component;

namespace vrdma::btl {
namespace {

using namespace mca;

int register_component() noexcept {
    if (const auto mismatch = check_layout()) {
        warn(*mismatch);
        return OPAL_ERR_NOT_AVAILABLE;
    }
    prepare_module(mca_btl_vrdma_component);
    register_parameters(mca_btl_vrdma_component.btl_version, module);
    register_variables(mca_btl_vrdma_component.btl_version);
    return OPAL_SUCCESS;
}

/// A setting in a site's parameter file must not end jobs that never asked for vrdma.
void refuse(const std::string& complaint) {
    if (is_wanted()) {
        stop_job(complaint);
    }
    warn({"stands-aside", {complaint}});
}

mca_btl_base_module_t** init(int* count, bool /*progress_threads*/, bool /*mpi_threads*/) noexcept {
    *count = 0;
    if (is_needless()) {
        log("this job is on one node and did not name vrdma, which stands aside");
        reporter::on_standing_aside("it is on one node and did not name vrdma");
        return nullptr;
    }
    warn_of_stray_parameters();
    try {
        std::string complaint;
        auto options = cuda_reg::options_from_parameters(complaint);
        if (!options) {
            refuse(complaint + origin_of_value_in(complaint));
            return nullptr;
        }
        Settings settings = read_parameters(module);
        if (is_wanted() && settings.cuda_copies && device_copies::load()) {
            ompi::switch_cuda_on();
        }
        if (settings.windows && !is_named_for_windows("rdma")) {
            // osc/rdma takes any BTL that has atomic operations. It loses updates on one whose
            // operations are not atomic against the CPU, so it gets ours only if the user asks for
            // it.
            module.btl_flags &= ~MCA_BTL_FLAGS_ATOMIC_FOPS;
            module.btl_atomic_flags = 0;
        }
        start_module(std::move(settings), std::move(*options));
        module.btl_flags |= ompi::remote_completion_flag;  // as a default, it would break ompi_info
    } catch (const Error& error) {
        const std::string complaint = text_of(error.notice());
        refuse(complaint + origin_of_value_in(complaint));
        return nullptr;
    } catch (const std::exception& error) {
        warn({"no-start", {error.what()}});
        return nullptr;
    }
    auto** modules = static_cast<mca_btl_base_module_t**>(std::malloc(sizeof(void*)));
    if (modules != nullptr) {
        modules[(*count)++] = &module;
    }
    return modules;  // Open MPI frees it
}

mca_btl_base_component_t describe_btl() noexcept {
    mca_btl_base_component_t component{};
    component.btl_version = describe("opal", "btl", BTL_VERSION / 100, BTL_VERSION / 10 % 10);
    component.btl_version.mca_register_component_params = register_component;
    component.btl_init = init;
    component.btl_progress = progress;
    return component;
}

}  // namespace
}  // namespace vrdma::btl

mca_btl_base_component_t mca_btl_vrdma_component = vrdma::btl::describe_btl();
