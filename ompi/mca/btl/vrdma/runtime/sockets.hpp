// The TCP lane's sockets, which are those of Open MPI's TCP BTL.
#pragma once

#include <memory>

#include "lanes/tcp/socket.hpp"

namespace vrdma::mca {

/// Has Open MPI pass us what comes by TCP, if the job has that BTL. Returns whether it has.
bool listen_to_sockets();
/// Null if TCP does not reach that rank. The caller does not hold the transport's lock.
std::unique_ptr<tcp::Socket> socket_to(PeerId id);

}  // namespace vrdma::mca
