// Settings that were meant for vrdma and that Open MPI ignores: misspelt ones, and openib's.
#pragma once

#include <string>

namespace vrdma::mca {

/// Warns of each unknown parameter on the job's first rank, and names the nearest real one.
void warn_of_stray_parameters();

/// A line that names the parameter file, if the complaint is about a value from one.
std::string origin_of_value_in(const std::string& complaint);

}  // namespace vrdma::mca
