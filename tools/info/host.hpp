// Looking over one host with the plugin's own discovery code. MPI_T must have been started.
#pragma once

#include "core/notice.hpp"
#include "core/settings.hpp"
#include "info/findings.hpp"

namespace vrdma::info {

/// As a job that was started from here would get them. Throws BadParameter.
Settings job_settings();
/// What to tell of an error of the plugin's own code.
Problem problem_of(const Error& error);

Findings inspect_host();

}  // namespace vrdma::info
