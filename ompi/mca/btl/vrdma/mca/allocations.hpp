// The blocks that MPI_Alloc_mem has handed out, so that each is registered whole, and so only once.
//
// Open MPI tells a BTL nothing of them. While this lives, it stands between Open MPI and its
// default allocator.
#pragma once

#include <cstddef>
#include <span>

namespace vrdma::mca {

class Allocations {
  public:
    Allocations();
    Allocations(const Allocations&) = delete;
    Allocations& operator=(const Allocations&) = delete;
    ~Allocations();

    /// The block that holds the whole range, or an empty one.
    static std::span<std::byte> around(void* base, std::size_t size) noexcept;
};

}  // namespace vrdma::mca
