// Turns the crash of an MPI call whose CPU code touches device memory into an error with its fix.
//
// That happens wherever the job's Open MPI cannot be made to know device memory, and in more
// places than vrdma could check. A handler for SIGSEGV covers them all, and costs nothing until
// then. A handler that the program had before gets each fault first.
#pragma once

namespace vrdma::mca::device_guard {

/// Does nothing on a node without a CUDA driver.
/// `has_driver` says whether vrdma itself could load that.
void start(bool cuda_copies, bool has_driver);
void stop();

}  // namespace vrdma::mca::device_guard
