// Memory that the processes of a node share.
//
// It is System V memory, marked for removal as soon as it is made. Linux lets peers attach it by id
// all the same, and frees it when the last of them has gone, however they end. Unlike a file it
// needs no room in /dev/shm; unlike a memfd it can be opened where ptrace is forbidden.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace vrdma {

/// Words that different ranks write lie this far apart. Arm's cache lines are of up to 256 bytes.
#ifdef __x86_64__
inline constexpr std::size_t cache_line = 64;
#else
inline constexpr std::size_t cache_line = 256;
#endif

struct Unmap {
    std::size_t size = 0;
    void operator()(std::byte* start) const noexcept;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

/// Returns zeroed memory, and the id by which peers attach it. Only pages that are used take
/// memory, and if it `is_sparse` the kernel sets none aside for the rest. Throws std::system_error.
std::pair<Mapping, int> make_shared_memory(std::size_t size, bool is_sparse);
/// Throws std::system_error.
Mapping attach_shared_memory(int id);

}  // namespace vrdma
