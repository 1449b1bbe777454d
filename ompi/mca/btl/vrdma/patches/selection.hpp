// Lets --mca btl vrdma choose vrdma's other components too. Open MPI makes the parameter by which
// it chooses among a framework's components read-only before any of them runs.
#pragma once

#include <string>

#include "openmpi/ompi.hpp"

namespace vrdma::patches {

inline void select_for(const mca_base_framework_t& framework, const std::string& choice) {
    const int index =
        mca_base_var_find(framework.framework_project, framework.framework_name, nullptr, nullptr);
    mca_base_var_set_flag(index, MCA_BASE_VAR_FLAG_SETTABLE, true);
    mca_base_var_set_value(index, choice.c_str(), choice.size(), MCA_BASE_VAR_SOURCE_SET, nullptr);
    mca_base_var_set_flag(index, MCA_BASE_VAR_FLAG_SETTABLE, false);
}

}  // namespace vrdma::patches
