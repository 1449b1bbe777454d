// A copy on the host of one of a reduction's buffers. The data moves as messages from this rank to
// itself, and so gets all that those do: any datatype, pinned chunks, and no wait in progress.
#pragma once

#include <cassert>
#include <memory>
#include <span>
#include <vector>

#include "ompi/mca/coll/vrdma/ompi.hpp"

namespace vrdma::coll::staging {

/// Requests of the PML or of a collective, of which the first error is kept.
class Requests {
  public:
    Requests() = default;
    Requests(const Requests&) = delete;
    Requests& operator=(const Requests&) = delete;
    ~Requests() { assert(pending_.empty()); }

    /// Calls `start(ompi_request_t**)`, which returns one of Open MPI's codes.
    template <typename Start>
    void add(Start start) {
        ompi_request_t* request = nullptr;
        if (const int result = start(&request); result == OMPI_SUCCESS) {
            pending_.push_back(request);
        } else {
            note(result);
        }
    }
    void note(int result) noexcept { error = error != OMPI_SUCCESS ? error : result; }
    /// Frees those that have ended, and returns whether all have. It makes no progress.
    bool reap() noexcept;
    /// Returns `error`.
    int wait() noexcept;

    int error = OMPI_SUCCESS;

  private:
    std::vector<ompi_request_t*> pending_;
};

class StagedBuffer {
  public:
    /// For up to `count` elements. `comm` may be an intercommunicator.
    StagedBuffer(ompi_datatype_t* type, std::size_t count, ompi_communicator_t* comm);

    [[nodiscard]] void* host() const noexcept { return host_; }
    /// Starts a copy of the first `count` elements from a device.
    void fetch(const void* device, std::size_t count, Requests& requests) const;
    /// These two copy to a device. The copy waits only for the kernels that were launched before
    /// expect().
    void expect(void* device, std::size_t count, Requests& requests);
    void deliver(std::size_t count, Requests& requests) const;

  private:
    void send(const void* from, std::size_t count, int tag, Requests& requests) const;
    void receive(void* to, std::size_t count, int tag, Requests& requests) const;

    ompi_datatype_t* type_;
    ompi_communicator_t* comm_;
    std::unique_ptr<std::byte[]> memory_;  // NOLINT(modernize-avoid-c-arrays): it is not zeroed
    void* host_;
    int delivery_tag_ = 0;
};

}  // namespace vrdma::coll::staging
