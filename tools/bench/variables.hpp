// Reading MCA parameters and vrdma's performance variables, between MPI_T_init_thread and
// MPI_T_finalize.
#pragma once

#include <mpi.h>

#include <optional>
#include <string>
#include <vector>

namespace vrdma::bench {

/// The value of btl_vrdma_NAME, or 0 if vrdma is not loaded.
inline unsigned long read_variable(const std::string& name) {
    int index = 0;
    int count = 0;
    unsigned long value = 0;
    MPI_T_pvar_session session = nullptr;
    MPI_T_pvar_handle handle = nullptr;
    if (MPI_T_pvar_get_index(("btl_vrdma_" + name).c_str(), MPI_T_PVAR_CLASS_SIZE, &index) !=
            MPI_SUCCESS ||
        MPI_T_pvar_session_create(&session) != MPI_SUCCESS) {
        return 0;
    }
    if (MPI_T_pvar_handle_alloc(session, index, nullptr, &handle, &count) == MPI_SUCCESS) {
        MPI_T_pvar_read(session, handle, &value);
        MPI_T_pvar_handle_free(session, &handle);
    }
    MPI_T_pvar_session_free(&session);
    return value;
}

/// An MCA parameter that is text, or else an unsigned number or a switch, in digits. Empty if no
/// component that is loaded has it.
inline std::optional<std::string> read_parameter(const std::string& name) {
    int index = 0;
    int count = 0;
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_T_cvar_handle handle = nullptr;
    if (MPI_T_cvar_get_index(name.c_str(), &index) != MPI_SUCCESS ||
        MPI_T_cvar_get_info(index, nullptr, nullptr, nullptr, &type, nullptr, nullptr, nullptr,
                            nullptr, nullptr) != MPI_SUCCESS ||
        MPI_T_cvar_handle_alloc(index, nullptr, &handle, &count) != MPI_SUCCESS) {
        return std::nullopt;
    }
    std::vector<char> text(static_cast<std::size_t>(count) + 1);
    std::size_t number = 0;
    MPI_T_cvar_read(handle, type == MPI_CHAR ? static_cast<void*>(text.data()) : &number);
    MPI_T_cvar_handle_free(&handle);
    return type == MPI_CHAR ? text.data() : std::to_string(number);
}

inline bool is_cuda_aware() {
    return read_parameter("opal_built_with_cuda_support") == "1";
}

/// vrdma names itself as Open MPI's accelerator where it is one.
inline bool takes_device_buffers() {
    return (is_cuda_aware() && read_parameter("opal_cuda_support") == "1") ||
           read_parameter("accelerator").value_or("").starts_with("vrdma");
}

}  // namespace vrdma::bench
