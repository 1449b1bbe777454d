// Makes Open MPI take vrdma's word for what is device memory, and use its copies.
#pragma once

#include <cstring>

#include "openmpi/ompi.hpp"

namespace vrdma::patches {

/// `is_base` says that it is the base of a datatype, which may be MPI_BOTTOM.
using IsOnDevice = bool(const void* address, bool is_base) noexcept;

#if OPAL_MAJOR_VERSION >= 5

/// 5.0 has chosen its accelerator by now. If that is ours, it goes by the name for which
/// MPIX_Query_cuda_support() looks: the component itself needs its own, but this is a copy.
/// Returns whether Open MPI uses our functions.
template <IsOnDevice* on_device, ompi::CopyBlock* copy, ompi::CopyBlock* move>
bool offer_device_functions() {
    const bool is_ours = ompi::accelerator() == "vrdma";
    if (is_ours) {
        std::memcpy(static_cast<char*>(
                        opal_accelerator_base_selected_component.base_version.mca_component_name),
                    "cuda", sizeof "cuda");
    }
    return is_ours;
}

#else

/// 4.1 takes every buffer for host memory until some BTL has given it these functions.
template <IsOnDevice* on_device, ompi::CopyBlock* copy, ompi::CopyBlock* move>
bool offer_device_functions() {
#if OPAL_CUDA_SUPPORT
    if (opal_cuda_support) {
        opal_cuda_add_initialization_function([](opal_common_cuda_function_table_t* table) {
            table->gpu_is_gpu_buffer = [](const void* address, opal_convertor_t* convertor) {
                return on_device(address, convertor != nullptr) ? 1 : 0;
            };
            table->gpu_cu_memcpy = [](void* to, const void* from, std::size_t size) {
                copy(to, from, size);
                return 0;
            };
            table->gpu_memmove = [](void* to, void* from, std::size_t size) {
                move(to, from, size);
                return 0;
            };
            return 0;  // the fourth is for BTLs that ask for asynchronous copies
        });
    }
#endif
    return ompi::has_accelerator();
}

#endif

}  // namespace vrdma::patches
