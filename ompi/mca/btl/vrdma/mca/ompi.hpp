// Open MPI's headers, and all that differs between its series and build options.
#pragma once

#include <string>

#include "cuda_reg/opal.hpp"

extern "C" {
#include "opal/datatype/opal_convertor.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/base/mca_base_vari.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/mpool/base/base.h"
#include "opal/mca/patcher/base/base.h"
#include "opal/mca/rcache/base/base.h"
#include "opal/memoryhooks/memory_internal.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_params.h"
#include "opal/util/output.h"
#include "opal/util/proc.h"
#if OPAL_MAJOR_VERSION < 5
#include "opal/mca/pmix/pmix.h"
// 5.0 lacks these, and must get as far as our message.
#pragma weak opal_pmix
#pragma weak opal_value_t_class
#endif
}

namespace vrdma::ompi {

#if OPAL_MAJOR_VERSION >= 5

inline constexpr bool passes_device_buffers = OPAL_CUDA_SUPPORT;
inline constexpr bool may_relock = false;
inline constexpr std::uint32_t device_get_flag = MCA_BTL_FLAGS_ACCELERATOR_GET;
inline constexpr std::uint32_t on_device_flag = CONVERTOR_ACCELERATOR;
inline constexpr std::uint32_t remote_completion_flag = MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION;
inline constexpr const char* device_parameter_prefix = "accelerator_";
inline constexpr auto global_scope = PMIX_GLOBAL;

inline void deliver(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* from,
                    mca_btl_base_tag_t tag, mca_btl_base_segment_t& segment) {
    const mca_btl_active_message_callback_t& handler = mca_btl_base_active_message_trigger[tag];
    const mca_btl_base_receive_descriptor_t message{from, &segment, 1, tag, handler.cbdata};
    handler.cbfunc(module, &message);
}

inline std::string host_of(const opal_proc_t* proc) {
    char* name = opal_get_proc_hostname(proc);
    std::string copy = name != nullptr ? name : "an unknown host";
    std::free(name);
    return copy;
}

#else

// 4.1 finds device buffers only once a BTL has started its common/cuda, which vrdma does not do.
inline constexpr bool passes_device_buffers = false;
inline constexpr bool may_relock = true;  // see relock.hpp
inline constexpr std::uint32_t device_get_flag = MCA_BTL_FLAGS_CUDA_GET;
inline constexpr std::uint32_t on_device_flag = CONVERTOR_CUDA;
inline constexpr std::uint32_t remote_completion_flag = 0;  // taken for granted
inline constexpr const char* device_parameter_prefix = "cuda_";
inline constexpr auto global_scope = OPAL_PMIX_GLOBAL;

inline void deliver(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* /*from*/,
                    mca_btl_base_tag_t tag, mca_btl_base_segment_t& segment) {
    const mca_btl_active_message_callback_t& handler = mca_btl_base_active_message_trigger[tag];
    mca_btl_base_descriptor_t message;  // handlers read these two fields only
    message.des_segments = &segment;
    message.des_segment_count = 1;
    handler.cbfunc(module, tag, &message, handler.cbdata);
}

inline std::string host_of(const opal_proc_t* proc) {
    const char* name = opal_get_proc_hostname(proc);
    return name != nullptr ? name : "an unknown host";
}

#endif

/// Whether a message for `convertor` can be taken straight from the program's memory.
inline bool is_plain_host_memory(const opal_convertor_t& convertor) {
    return (convertor.flags & on_device_flag) == 0 && opal_convertor_need_buffers(&convertor) == 0;
}

}  // namespace vrdma::ompi
