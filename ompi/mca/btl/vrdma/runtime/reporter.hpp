// When a rank gives its report: at finalize, on a signal, in a stall, and as its job is aborted.
// Unless a btl_vrdma_report parameter is set, no handler or progress function is installed.
#pragma once

#include "engine/transport.hpp"

namespace vrdma::mca::reporter {

void start(Transport& transport);
/// For an error that is about to end the job.
void on_failure();
/// At finalize.
void stop();
/// Reports why vrdma does not start in this rank.
void on_standing_aside(const std::string& why);

}  // namespace vrdma::mca::reporter
