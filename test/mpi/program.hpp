// What the test programs without GoogleTest share.
#pragma once

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace vrdma::test {

inline void require(bool holds, const std::string& what) {
    if (!holds) {
        std::fprintf(stderr, "it should hold that %s\n", what.c_str());
        std::abort();
    }
}

inline int rank_in(MPI_Comm comm) {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

#if OMPI_MAJOR_VERSION >= 5
/// A communicator of all of the job's ranks.
inline MPI_Comm world_of(MPI_Session session) {
    MPI_Group group = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "vrdma", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}
#endif

}  // namespace vrdma::test
