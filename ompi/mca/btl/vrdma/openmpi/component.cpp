#include "config.h"  // first, or it would clash with Open MPI's
//
#include "openmpi/component.hpp"

namespace vrdma::mca {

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

}  // namespace vrdma::mca
