// Runs GoogleTest on every rank. Rank 0 reports; a failure on any rank ends the job, as the others
// might wait for it for ever.
#include <unistd.h>

#include <cstdio>

#include "bench/cuda.hpp"
#include "doubles/forbid.hpp"
#include "mpi/job.hpp"

namespace vrdma::test {
namespace {

class Lockstep : public testing::EmptyTestEventListener {
    void OnTestPartResult(const testing::TestPartResult& result) override {
        if (result.failed()) {
            std::fflush(stdout);
            std::fprintf(stderr, "rank %d: %s:%d: %s\n", rank(), result.file_name(),
                         result.line_number(), result.message());
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    /// A test gets VRDMA_TEST_SECONDS, if that is set. The one that VRDMA_TEST_HANG names never
    /// ends.
    void OnTestStart(const testing::TestInfo& test) override {
        if (const char* seconds = std::getenv("VRDMA_TEST_SECONDS")) {
            alarm(std::strtoul(seconds, nullptr, 10));
        }
        for (const char* name = std::getenv("VRDMA_TEST_HANG");
             name != nullptr && std::string_view(name) == test.name();) {
            pause();
        }
    }
    void OnTestEnd(const testing::TestInfo& /*test*/) override { MPI_Barrier(MPI_COMM_WORLD); }
};

/// A pass means nothing if another transport carried the data.
class LaneWasUsed : public testing::Environment {
    void TearDown() override {
        unsigned long messages = read_variable(lane() + "_messages");
        MPI_Allreduce(MPI_IN_PLACE, &messages, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
        EXPECT_TRUE(lane() == "any" || (messages > 0) == (lane() != "none"))
            << "messages on the lane " << lane();
        if (const char* pml = std::getenv("VRDMA_TEST_EXPECT_PML")) {
            EXPECT_EQ(bench::read_parameter("pml"), pml);
        }
    }
};

}  // namespace
}  // namespace vrdma::test

int main(int argc, char** argv) {
    using namespace vrdma::test;
    testing::InitGoogleTest(&argc, argv);
    if (std::getenv("VRDMA_TEST_FORBID_CMA") != nullptr && !forbid_cma()) {
        std::perror("seccomp");
        return 1;
    }
    if (std::getenv("VRDMA_TEST_GPU_FIRST") != nullptr) {
        vrdma::bench::cuda::select_gpu(0);
    }
    int threads = 0;
    MPI_Init_thread(
        &argc, &argv,
        std::getenv("VRDMA_TEST_THREADS") != nullptr ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE,
        &threads);
    MPI_T_init_thread(threads, &threads);  // Open MPI takes this for the level of all of MPI
    if (GTEST_FLAG_GET(filter).find("Device") != std::string::npos) {
        // As in most programs, Open MPI sees a buffer before CUDA has started.
        MPI_Bcast(&threads, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    if (rank() != 0) {
        delete listeners.Release(listeners.default_result_printer());
    }
    listeners.Append(new Lockstep);
    testing::AddGlobalTestEnvironment(new LaneWasUsed);
    const int status = RUN_ALL_TESTS();
    MPI_T_finalize();
    MPI_Finalize();
    return status;
}
