// A line for each step of each message, with btl_base_verbose at 60 or more.
#pragma once

#include "lanes/lane.hpp"

namespace vrdma::mca {

bool wants_trace();
/// Prints `step`, followed by the peer's name.
void trace(const Peer& peer, const std::string& step,
           std::chrono::system_clock::time_point when = std::chrono::system_clock::now());
/// Traces the sending of one of Open MPI's messages, which has `size` bytes and begins with `head`.
void trace_send(const Peer& to, Tag tag, Bytes head, std::size_t size);
void trace_arrival(const Peer& from, Tag tag, Bytes message);

}  // namespace vrdma::mca
