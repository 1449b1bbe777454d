// Telling the user.
#pragma once

#include <string>

#include "core/notice.hpp"
#include "core/wire.hpp"

namespace vrdma::mca {

/// The text of `notice`, and of one about a peer.
std::string text_of(const Notice& notice);
Notice about(PeerId peer, Notice notice);

/// Prints the notice, once for each node.
void warn(const Notice& notice);
void print(const std::string& text);
/// Ends the job, which Open MPI would not do for a component that fails to start.
[[noreturn]] void stop_job(const std::string& text);
/// With btl_base_verbose at 10 or more.
void log(const std::string& line);

}  // namespace vrdma::mca
