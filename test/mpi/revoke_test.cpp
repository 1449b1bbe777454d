// MPIX_Comm_revoke under pml/vrdma.
#include "mpi/job.hpp"

#if OMPI_MAJOR_VERSION >= 5
#include <mpi-ext.h>

namespace vrdma::test {
namespace {

MPI_Comm returning_errors(MPI_Comm comm) {
    MPI_Comm copy = MPI_COMM_NULL;
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
    return copy;
}

TEST(OwnPml, ARevocationEndsTheRequestsOfEveryRankAndRefusesNewOnes) {
    MPI_Comm comm = returning_errors(MPI_COMM_WORLD);
    const Buffer buffer(host, mib);
    const int next = (rank() + 1) % ranks();
    std::array<MPI_Request, 4> requests{};
    MPI_Irecv(nullptr, 0, MPI_BYTE, next, 1, comm, requests.data());
    MPI_Irecv(nullptr, 0, MPI_BYTE, MPI_ANY_SOURCE, 1, comm, &requests[1]);
    MPI_Isend(buffer.data(), mib, MPI_BYTE, next, 2, comm, &requests[2]);
    MPI_Issend(nullptr, 0, MPI_BYTE, next, 2, comm, &requests[3]);
    MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_EQ(rank() == 0 ? MPIX_Comm_revoke(comm) : MPI_Probe(0, 1, comm, MPI_STATUS_IGNORE),
              rank() == 0 ? MPI_SUCCESS : MPIX_ERR_REVOKED);
    int revoked = 0;
    MPIX_Comm_is_revoked(comm, &revoked);
    EXPECT_EQ(revoked, 1);
    for (MPI_Request& request : requests) {
        EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    }
    MPI_Isend(nullptr, 0, MPI_BYTE, next, 0, comm, requests.data());
    MPI_Irecv(nullptr, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, comm, &requests[1]);
    EXPECT_EQ(MPI_Wait(requests.data(), MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    EXPECT_EQ(MPI_Wait(&requests[1], MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    EXPECT_EQ(MPI_Barrier(comm), MPIX_ERR_REVOKED);
    MPI_Comm_free(&comm);
}

TEST(OwnPml, ACommunicatorGetsNothingOfARevokedOneWhoseIndexItTakes) {
    for (int round = 0; round < 3; ++round) {
        MPI_Comm comm = returning_errors(MPI_COMM_WORLD);
        int found = 1;
        EXPECT_EQ(MPI_Iprobe(MPI_ANY_SOURCE, 0, comm, &found, MPI_STATUS_IGNORE), MPI_SUCCESS);
        EXPECT_EQ(found, 0);
        if (rank() == 1) {
            MPI_Comm_free(&comm);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank() == 0) {
            MPI_Send(nullptr, 0, MPI_BYTE, 1, 0, comm);
            MPIX_Comm_revoke(comm);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank() != 1) {
            MPI_Comm_free(&comm);
        }
    }
}

TEST(OwnPml, ARevocationReachesBothSidesOfAnIntercommunicator) {
    MPI_Comm side = MPI_COMM_NULL;
    MPI_Comm both = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank() % 2, 0, &side);
    MPI_Intercomm_create(side, 0, MPI_COMM_WORLD, 1 - rank() % 2, 0, &both);
    MPI_Comm_set_errhandler(both, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank() == 0) {
        MPIX_Comm_revoke(both);
    }
    EXPECT_EQ(MPI_Recv(nullptr, 0, MPI_BYTE, 0, 0, both, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    MPI_Comm_free(&both);
    MPI_Comm_free(&side);
}

}  // namespace
}  // namespace vrdma::test
#endif
