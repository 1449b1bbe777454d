// The symbol that Open MPI loads, and the steps by which it starts us.
#include "config.h"  // first, or it would clash with Open MPI's
//
#include "cuda_reg/mca.hpp"
#include "mca/component.hpp"
#include "mca/device_copies.hpp"
#include "mca/layout.hpp"
#include "mca/messages.hpp"
#include "mca/module.hpp"
#include "mca/other_btls.hpp"
#include "mca/parameters.hpp"
#include "mca/reporter.hpp"
#include "mca/stray_parameters.hpp"
#include "mca/variables.hpp"

extern "C" __attribute__((visibility("default"))) mca_btl_base_component_t mca_btl_vrdma_component;

namespace vrdma::mca {

int progress() noexcept {
    return runtime != nullptr ? runtime->progress() : 0;
}

mca_base_component_t describe(std::string_view project, std::string_view framework,
                              int framework_major, int framework_minor) noexcept {
    mca_base_component_t base{};
    const auto copy = [](char* to, std::string_view text) { text.copy(to, text.size()); };
    base.mca_major_version = MCA_BASE_VERSION_MAJOR;
    base.mca_minor_version = MCA_BASE_VERSION_MINOR;
    base.mca_release_version = MCA_BASE_VERSION_RELEASE;
    copy(base.mca_project_name, project);
    base.mca_project_major_version = OPAL_MAJOR_VERSION;
    base.mca_project_minor_version = OPAL_MINOR_VERSION;
    base.mca_project_release_version = OPAL_RELEASE_VERSION;
    copy(base.mca_type_name, framework);
    base.mca_type_major_version = framework_major;
    base.mca_type_minor_version = framework_minor;
    copy(base.mca_component_name, "vrdma");
    base.mca_component_major_version = VRDMA_MAJOR_VERSION;
    base.mca_component_minor_version = VRDMA_MINOR_VERSION;
    base.mca_component_release_version = VRDMA_RELEASE_VERSION;
    return base;
}

namespace {

Counters counters;

int register_component() noexcept {
    if (const auto mismatch = check_layout()) {
        warn(*mismatch);
        return OPAL_ERR_NOT_AVAILABLE;
    }
    prepare_module(mca_btl_vrdma_component);
    register_parameters(mca_btl_vrdma_component.btl_version, module);
    register_variables(mca_btl_vrdma_component.btl_version, counters);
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
            refuse(complaint);
            return nullptr;
        }
        Settings settings = read_parameters(module);
        if (is_wanted() && settings.cuda_copies && device_copies::load()) {
            ompi::switch_cuda_on();
        }
        options->load_cuda = ompi::has_accelerator();
        runtime = new Runtime(std::move(settings), std::move(*options), counters);
        module.btl_flags |= ompi::remote_completion_flag;  // as a default, it would break ompi_info
    } catch (const Error& error) {
        refuse(text_of(error.notice()));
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
}  // namespace vrdma::mca

mca_btl_base_component_t mca_btl_vrdma_component = vrdma::mca::describe_btl();
