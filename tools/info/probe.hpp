// A transport of the tool's own on just one port, so that no other rail can cover for it.
#pragma once

#include <deque>

#include "engine/faces.hpp"

namespace vrdma::info {

class Probe final : public TransportCallbacks {
  public:
    /// Throws Error.
    Probe(PeerId me, const Settings& job, const std::string& port);

    /// Reads the peer's memory into `mine`, and returns the seconds that
    /// took. Empty, with `trouble` set, if it failed.
    std::optional<double> read(Peer& peer, Memory& mine, std::uint64_t address,
                               const Handle& handle);

    std::string trouble;

  private:
    void receive(Peer& /*from*/, Tag /*tag*/, Bytes /*message*/) noexcept override {}
    void sent(Fragment& /*fragment*/) noexcept override {}
    void transferred(Transfer& /*transfer*/) noexcept override { done_ = true; }
    void fail(const Notice& why, Peer* culprit) noexcept override;
    void warn(const Notice& /*notice*/) noexcept override {}
    void log(const std::string& /*line*/) noexcept override {}
    void trace(const Peer& /*peer*/, const std::string& /*step*/,
               std::chrono::system_clock::time_point /*time*/) noexcept override {}
    Entry acquire(void* base, std::size_t size, Access access, RailSet rails) noexcept override;
    void release(Entry entry) noexcept override { *static_cast<cuda_reg::Pin*>(entry.token) = {}; }

    bool done_ = false;
    Counters counters_;
    cuda_reg::Registry registry_{{.load_cuda = false, .warn = nullptr}};

  public:
    Transport transport;

  private:
    std::deque<cuda_reg::Pin> pins_;  // gone before the transport's protection domains
};

}  // namespace vrdma::info
