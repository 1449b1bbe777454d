// Open MPI's headers, and all that differs between its series and build options.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda_reg/opal.hpp"

extern "C" {
#include "opal/datatype/opal_convertor.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/base/mca_base_vari.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/installdirs/installdirs.h"
#include "opal/mca/memory/base/base.h"
#include "opal/mca/patcher/base/base.h"
#include "opal/memoryhooks/memory.h"
#include "opal/memoryhooks/memory_internal.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_params.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/output.h"
#include "opal/util/proc.h"
#if OPAL_MAJOR_VERSION < 5
#include "opal/mca/pmix/pmix.h"
// Open MPI 5 lacks these symbols. They are weak so that the plugin still loads there, and can say
// that it was built for another series.
#pragma weak opal_pmix
#pragma weak opal_value_t_class
#if OPAL_CUDA_SUPPORT
#include "opal/datatype/opal_datatype_cuda.h"
#endif
#else
#include "opal/mca/accelerator/base/base.h"
// And Open MPI 4.1 lacks these.
#pragma weak opal_accelerator
#pragma weak opal_accelerator_base_selected_component
#endif
}

namespace vrdma::ompi {

inline constexpr bool is_cuda_aware = OPAL_CUDA_SUPPORT;
/// Whether Open MPI can take device buffers. From 5.0 any build can, with vrdma as its accelerator.
inline constexpr bool passes_device_buffers = is_cuda_aware || OPAL_MAJOR_VERSION >= 5;

/// Returns once the bytes are there.
using CopyBlock = void(void* to, const void* from, std::size_t size) noexcept;
/// Gets a message that another BTL has received, in one segment.
using Take = void(std::span<const std::byte> message) noexcept;

inline std::span<const std::byte> bytes_of(const mca_btl_base_segment_t& segment) {
    return {static_cast<const std::byte*>(segment.seg_addr.pval), segment.seg_len};
}

#if OPAL_MAJOR_VERSION >= 5

inline constexpr std::uint32_t device_get_flag = MCA_BTL_FLAGS_ACCELERATOR_GET;
inline constexpr std::uint32_t on_device_flag = CONVERTOR_ACCELERATOR;
inline constexpr std::uint32_t remote_completion_flag = MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION;
inline constexpr const char* device_parameter_prefix = "accelerator_";
inline constexpr auto global_scope = PMIX_GLOBAL;
inline constexpr auto uint32_value = PMIX_UINT32;
inline constexpr auto string_value = PMIX_STRING;

inline void deliver(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* from,
                    mca_btl_base_tag_t tag, mca_btl_base_segment_t& segment) {
    const mca_btl_active_message_callback_t& handler = mca_btl_base_active_message_trigger[tag];
    const mca_btl_base_receive_descriptor_t message{from, &segment, 1, tag, handler.cbdata};
    handler.cbfunc(module, &message);
}

template <Take* take>
void take_messages(mca_btl_base_tag_t tag) {
    mca_btl_base_active_message_trigger[tag].cbfunc =
        [](mca_btl_base_module_t*, const mca_btl_base_receive_descriptor_t* message) {
            take(bytes_of(*message->des_segments));
        };
}

inline std::string host_of(const opal_proc_t* proc) {
    char* name = opal_get_proc_hostname(proc);
    std::string copy = name != nullptr ? name : "an unknown host";
    std::free(name);
    return copy;
}

inline std::string_view accelerator() {
    return static_cast<const char*>(
        opal_accelerator_base_selected_component.base_version.mca_component_name);
}

/// Whether any buffer can be on a device.
inline bool has_accelerator() {
    return accelerator() != "null";
}

/// From 5.0 there is nothing to do, as choosing the accelerator has settled this.
inline void switch_cuda_on() {}

inline bool is_on_device(const void* address) {
    int device = 0;
    std::uint64_t flags = 0;
    return opal_accelerator.check_addr(address, &device, &flags) > 0;
}

#else

inline constexpr std::uint32_t device_get_flag = MCA_BTL_FLAGS_CUDA_GET;
inline constexpr std::uint32_t on_device_flag = CONVERTOR_CUDA;
inline constexpr std::uint32_t remote_completion_flag = 0;  // taken for granted
inline constexpr const char* device_parameter_prefix = "cuda_";
inline constexpr auto global_scope = OPAL_PMIX_GLOBAL;
inline constexpr auto uint32_value = OPAL_UINT32;
inline constexpr auto string_value = OPAL_STRING;

inline void deliver(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* /*from*/,
                    mca_btl_base_tag_t tag, mca_btl_base_segment_t& segment) {
    const mca_btl_active_message_callback_t& handler = mca_btl_base_active_message_trigger[tag];
    mca_btl_base_descriptor_t message;  // handlers read these two fields only
    message.des_segments = &segment;
    message.des_segment_count = 1;
    handler.cbfunc(module, tag, &message, handler.cbdata);
}

template <Take* take>
void take_messages(mca_btl_base_tag_t tag) {
    mca_btl_base_active_message_trigger[tag].cbfunc =
        [](mca_btl_base_module_t*, mca_btl_base_tag_t, mca_btl_base_descriptor_t* message, void*) {
            take(bytes_of(*message->des_segments));
        };
}

inline std::string host_of(const opal_proc_t* proc) {
    const char* name = opal_get_proc_hostname(proc);
    return name != nullptr ? name : "an unknown host";
}

inline bool has_accelerator() {
    return passes_device_buffers && opal_cuda_support;
}

/// Overrides opal_cuda_support, which some distributions turn off for fear of a missing driver.
inline void switch_cuda_on() {
    opal_cuda_support = is_cuda_aware;
}

inline bool is_on_device([[maybe_unused]] const void* address) {
#if OPAL_CUDA_SUPPORT
    char* bytes = static_cast<char*>(const_cast<void*>(address));
    return opal_cuda_check_bufs(bytes, bytes);
#else
    return false;
#endif
}

#endif

#if OPAL_MAJOR_VERSION >= 6

/// Fills the entries that 6.0 added to an accelerator. Only smcuda needs those that refuse.
inline void fill_newer_entries(opal_accelerator_base_module_t& module, auto refuse) {
    module.is_ipc_enabled = [] { return false; };
    module.get_memkind = [](ompi_memkind_t* kind) {  // Open MPI frees the texts
        *kind = {strdup("cuda"), false, 3, {strdup("host"), strdup("device"), strdup("managed")}};
    };
    module.sync_stream = refuse;
    module.wait_event = refuse;
    module.mem_move_async = refuse;
    module.mem_alloc_stream = refuse;
    module.mem_release_stream = refuse;
    module.num_devices = refuse;
    module.get_mem_bw = refuse;
}

#else

inline void fill_newer_entries(auto& /*module*/, auto /*refuse*/) {}

#endif

/// Returns how much was packed, which can be less than `size`.
inline std::size_t pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) {
    iovec room{to, size};
    std::uint32_t count = 1;
    opal_convertor_pack(&convertor, &room, &count, &size);
    return size;
}

inline void unpack(opal_convertor_t& convertor, const std::byte* from, std::size_t size) {
    iovec data{const_cast<std::byte*>(from), size};
    std::uint32_t count = 1;
    opal_convertor_unpack(&convertor, &data, &count, &size);
}

/// As pack(), with each block handed to `copy`.
template <CopyBlock* copy>
std::size_t pack_through(opal_convertor_t& convertor, std::byte* to, std::size_t size) {
#if OPAL_CUDA_SUPPORT || OPAL_MAJOR_VERSION >= 5
    const memcpy_fct_t usual =
        std::exchange(convertor.cbmemcpy,
                      [](void* target, const void* from, std::size_t length, opal_convertor_t*) {
                          copy(target, from, length);
                          return target;
                      });
    size = pack(convertor, to, size);
    convertor.cbmemcpy = usual;
    return size;
#else
    return pack(convertor, to, size);
#endif
}

inline bool is_on_device(const opal_convertor_t& convertor) {
    return (convertor.flags & on_device_flag) != 0;
}

/// Whether a message for `convertor` can be taken straight from the program's memory.
inline bool is_plain_host_memory(const opal_convertor_t& convertor) {
    return !is_on_device(convertor) && opal_convertor_need_buffers(&convertor) == 0;
}

}  // namespace vrdma::ompi
