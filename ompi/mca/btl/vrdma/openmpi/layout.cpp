#include "openmpi/layout.hpp"

#include <algorithm>
#include <cctype>
#include <vector>

#include "openmpi/messages.hpp"

namespace vrdma::mca {
namespace {

std::string difference(const std::string& running, const std::string& series,
                       std::span<const Class> more) {
    // A site can replace the version string with any text. The sizes below still tell.
    if (std::isdigit(static_cast<unsigned char>(running[0])) != 0 && !running.starts_with(series)) {
        return "the release series";
    }
    if (opal_built_with_cuda_support != (OPAL_CUDA_SUPPORT != 0)) {
        return opal_built_with_cuda_support ? "only the running one is CUDA-aware"
                                            : "the running one is not CUDA-aware";
    }
    std::vector classes{
        Class{opal_list_item_t_class, sizeof(opal_list_item_t)},
        Class{opal_proc_t_class, sizeof(opal_proc_t)},
        Class{opal_convertor_t_class, sizeof(opal_convertor_t)},
        Class{opal_datatype_t_class, sizeof(opal_datatype_t)},
        Class{mca_base_var_t_class, sizeof(mca_base_var_t)},
        Class{mca_btl_base_descriptor_t_class, sizeof(mca_btl_base_descriptor_t)},
    };
    std::ranges::copy(more, std::back_inserter(classes));
    for (const Class& entry : classes) {
        const auto [smaller, larger] = std::minmax(entry.running.cls_sizeof, entry.built_size);
        if (larger - smaller > entry.leeway) {
            return std::string(entry.running.cls_name) + " has " +
                   std::to_string(entry.running.cls_sizeof) + " bytes, not " +
                   std::to_string(entry.built_size) + " (--enable-debug is one cause)";
        }
    }
    return {};
}

}  // namespace

std::optional<Notice> check_layout(std::span<const Class> more) {
    const std::string running = static_cast<const char*>(opal_version_string);
    const std::string series =
        std::to_string(OPAL_MAJOR_VERSION) + '.' + std::to_string(OPAL_MINOR_VERSION) + '.';
    const std::string found = difference(running, series, more);
    if (found.empty()) {
        return std::nullopt;
    }
    return Notice{"wrong-open-mpi",
                  {series + std::to_string(OPAL_RELEASE_VERSION), running, found}};
}

bool layout_suits(const char* component, std::span<const Class> classes) {
    std::optional<Notice> mismatch = check_layout(classes);
    if (mismatch) {
        mismatch->values.insert(mismatch->values.begin(), component);
        warn({"component-layout", mismatch->values});
    }
    return !mismatch;
}

}  // namespace vrdma::mca
