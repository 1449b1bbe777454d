// Reading vrdma's performance variables, between MPI_T_init_thread and MPI_T_finalize.
#pragma once

#include <mpi.h>

#include <string>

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

}  // namespace vrdma::bench
