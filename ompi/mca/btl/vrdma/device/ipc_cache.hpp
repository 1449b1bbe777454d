// Other processes' device allocations that we have opened, by their ids.
#pragma once

#include <list>
#include <memory>

#include "core/lane.hpp"
#include "device/messages.hpp"

namespace vrdma::device {

/// Closes itself. One that would not open is kept too, so that it is tried only once.
class Import {
  public:
    Import(const Services& services, const Peer& its_owner, cuda_reg::GpuContext& its_context,
           const Grant& grant);
    Import(const Import&) = delete;
    Import& operator=(const Import&) = delete;
    ~Import();

    /// Where a range of the owner's lies for us, or null if it cannot be read.
    [[nodiscard]] const std::byte* view(std::uint64_t address, std::size_t size) const noexcept;

    const Peer& owner;
    cuda_reg::GpuContext& context;
    const cuda_reg::Allocation allocation;

  private:
    const Services& services_;
    std::optional<cuda_reg::IpcMapping> mapping_;
    std::string trouble_ = "a buffer lies outside the allocation that its owner named";
};

class IpcCache {
  public:
    explicit IpcCache(const Services& services) : services_(services) {}

    /// Null if it has not been opened in that context.
    std::shared_ptr<Import> find(const Peer& owner, const cuda_reg::GpuContext& context,
                                 std::uint64_t allocation) noexcept;
    /// As find(), but opens it if need be.
    std::shared_ptr<Import> open(const Peer& owner, cuda_reg::GpuContext& context,
                                 const Grant& grant) noexcept;
    bool on_revocation(Peer& owner, const Revocation& revocation) noexcept;

  private:
    const Services& services_;
    /// The latest first. A transfer keeps its own open, whatever happens here.
    std::list<std::shared_ptr<Import>> imports_;
};

}  // namespace vrdma::device
