#include "openmpi/parameters.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "core/notice.hpp"
#include "cuda_reg/mca.hpp"
#include "lanes/lane.hpp"
#include "openmpi/mpi.hpp"
#include "openmpi/other_btls.hpp"
#include "openmpi/trace.hpp"
#include "parsing/text.hpp"

namespace vrdma::mca {
namespace {

/// Open MPI owns the strings and keeps these pointers up to date.
std::vector<char*> texts(parameters().size());

/// One of the numbers that Open MPI registers for every BTL.
struct Standard {
    std::string name;
    std::size_t min;
    std::size_t max;
    bool bounds_messages = false;
};

std::vector<Standard> standard_numbers() {
    constexpr std::size_t least = Peer::least_message;  // any header of ob1's, with a handle
    constexpr std::size_t most = std::size_t{4} << 20U;
    const std::string device = ompi::device_parameter_prefix;
    return {{"eager_limit", least, most, true},
            {"max_send_size", least, most, true},
            {device + "eager_limit", least, most, true},
            {device + "max_send_size", least, most, true},
            {device + "rdma_limit", 0, SIZE_MAX},
            {"rndv_eager_limit", 0, most},
            {"get_limit", 1, SIZE_MAX},
            {"put_limit", 1, SIZE_MAX},
            {"get_alignment", 0, most},
            {"put_alignment", 0, most},
            {"rdma_pipeline_send_length", 0, SIZE_MAX},
            {"rdma_pipeline_frag_size", 1, SIZE_MAX},
            {"min_rdma_pipeline_size", 0, SIZE_MAX},
            {"exclusivity", 0, UINT32_MAX},
            {"latency", 0, UINT32_MAX},
            {"bandwidth", 0, UINT32_MAX}};
}

/// What the user typed for a parameter, or null.
const char* typed_text(const mca_base_var_t& variable) {
    if (variable.mbv_source == MCA_BASE_VAR_SOURCE_ENV) {
        return std::getenv((std::string("OMPI_MCA_") + variable.mbv_full_name).c_str());
    }
    const auto* line = static_cast<const mca_base_var_file_value_t*>(variable.mbv_file_value);
    return line != nullptr ? line->mbvfv_value : nullptr;
}

/// Null if this Open MPI has no such parameter.
const mca_base_var_t* find(const Standard& standard) {
    const mca_base_var_t* variable = nullptr;
    const int index = mca_base_var_find("opal", "btl", "vrdma", standard.name.c_str());
    return mca_base_var_get(index, &variable) == OPAL_SUCCESS ? variable : nullptr;
}

/// Returns its value, or 0 if this Open MPI has no such parameter.
std::size_t reread(const Standard& standard) {
    const mca_base_var_t* variable = find(standard);
    if (variable == nullptr) {
        return 0;
    }
    const bool wide = variable->mbv_type == MCA_BASE_VAR_TYPE_SIZE_T;
    auto* as_size = reinterpret_cast<std::size_t*>(variable->mbv_storage);
    auto* as_unsigned = reinterpret_cast<unsigned*>(variable->mbv_storage);
    if (const char* text = typed_text(*variable)) {
        const auto value = parsing::parse_size(text, standard.min, standard.max);
        if (!value) {
            throw BadParameter(
                standard.name, text,
                "a whole number from " + std::to_string(standard.min) +
                    (standard.max == SIZE_MAX ? " up" : " to " + std::to_string(standard.max)) +
                    ", perhaps with k, M or G");
        }
        if (wide) {
            *as_size = *value;
        } else {
            *as_unsigned = static_cast<unsigned>(*value);
        }
    }
    return wide ? *as_size : *as_unsigned;
}

void check_flags(const mca_btl_base_module_t& module) {
    constexpr std::uint32_t able = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_RDMA |
                                   MCA_BTL_FLAGS_SEND_INPLACE | MCA_BTL_FLAGS_ATOMIC_FOPS |
                                   ompi::device_get_flag | ompi::remote_completion_flag;
    if ((module.btl_flags & MCA_BTL_FLAGS_SEND) == 0 || (module.btl_flags & ~able) != 0) {
        const char* text = std::getenv("OMPI_MCA_btl_vrdma_flags");
        throw BadParameter(
            "flags", text != nullptr ? text : std::to_string(module.btl_flags),
            "send, with any of put, get, fetching-atomics, inplace and the flag for GPU gets");
    }
}

}  // namespace

void register_parameters(mca_base_component_t& component, mca_btl_base_module_t& module) {
    auto text = texts.begin();
    for (const Parameter& parameter : parameters()) {
        *text = const_cast<char*>(parameter.default_text);
        const std::string help = std::string(parameter.help) + ". Allowed: " + parameter.allowed;
        mca_base_component_var_register(
            &component, parameter.name, help.c_str(), MCA_BASE_VAR_TYPE_STRING, nullptr, 0,
            mca_base_var_flag_t{}, mca_base_var_info_lvl_t(OPAL_INFO_LVL_1 + parameter.level - 1),
            MCA_BASE_VAR_SCOPE_READONLY, &*text++);
    }
    cuda_reg::register_parameters("btl", "vrdma");
    mca_btl_base_param_register(&component, &module);
}

std::string text_of_parameter(std::string_view name) {
    const char* text =
        texts.at(std::ranges::find(parameters(), name, &Parameter::name) - parameters().begin());
    return text != nullptr ? text : "";
}

Settings read_parameters(const mca_btl_base_module_t& module) {
    Settings settings;
    auto text = texts.begin();
    for (const Parameter& parameter : parameters()) {
        const char* value = *text++;
        parameter.apply(settings, value != nullptr ? value : "");
    }
    settings.max_message = 0;
    std::map<std::string, std::size_t> values;
    for (const Standard& standard : standard_numbers()) {
        const std::size_t value = values[standard.name] = reread(standard);
        settings.max_message = std::max(settings.max_message, standard.bounds_messages ? value : 0);
    }
    settings.eager_limit = module.btl_eager_limit;
    const std::size_t device_limit =
        values.at(std::string(ompi::device_parameter_prefix) + "eager_limit");
    settings.device_eager_limit = device_limit != 0 ? device_limit : settings.eager_limit;
    check_flags(module);
    settings.gets = (module.btl_flags & MCA_BTL_FLAGS_GET) != 0;
    settings.local_ranks = std::max<std::int64_t>(opal_process_info.num_local_peers, 0) + 1;
    settings.local_rank = opal_process_info.my_local_rank;
    settings.job_ranks = ompi_proc_world_size();
    settings.trace = wants_trace();

    settings.windows = may_have_windows("vrdma");

    return settings;
}

void lower_limits(std::size_t max_message) {
    for (const Standard& standard : standard_numbers()) {
        const bool bounds = standard.bounds_messages || standard.name == "rndv_eager_limit";
        if (const mca_base_var_t* variable = bounds ? find(standard) : nullptr) {
            std::size_t& limit = variable->mbv_storage->sizetval;
            limit = std::min(limit, max_message);
        }
    }
}

}  // namespace vrdma::mca
