// A connection to one peer, as the TCP lane needs it. Open MPI's TCP BTL provides it.
#pragma once

#include <atomic>

#include "core/wire.hpp"

namespace vrdma::tcp {

/// Packets and puts arrive in order. Only the program's threads may make these calls.
class Socket {
  public:
    /// What it means if the connection closes now.
    enum class Parting : std::uint8_t {
        too_early,  // the peer cannot finalize before this rank does, so it must have died
        in_time,    // both are finalizing
        unknown,    // the two finalize apart, so each has to say goodbye
    };

    virtual ~Socket() = default;

    [[nodiscard]] virtual std::size_t longest_packet() const noexcept = 0;
    /// Room for one packet, or null. After a success the next call must be send().
    virtual std::byte* reserve(std::size_t size) noexcept = 0;
    /// These two return false if the connection has failed.
    virtual bool send() noexcept = 0;
    virtual bool put(std::uint64_t source, std::uint64_t target, std::size_t size) noexcept = 0;
    [[nodiscard]] virtual Parting parting() const noexcept = 0;

    std::atomic<unsigned> unsent = 0;  // packets and puts that the kernel has yet to take
};

}  // namespace vrdma::tcp
