#include "memory/shared_memory.hpp"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "cuda_reg/cuda_reg.hpp"

namespace vrdma {

void Unmap::operator()(std::byte* start) const noexcept {
    munmap(start, size);
}

std::pair<Mapping, int> make_shared_memory(std::size_t size, bool is_sparse) {
    const int id = shmget(IPC_PRIVATE, size, (is_sparse ? SHM_NORESERVE : 0) | S_IRUSR | S_IWUSR);
    if (id < 0) {
        throw std::system_error(errno, std::generic_category(), "shmget");
    }
    const auto remove = [](const int* made) { shmctl(*made, IPC_RMID, nullptr); };
    const std::unique_ptr<const int, decltype(remove)> removal(&id);
    return {attach_shared_memory(id), id};
}

Mapping attach_shared_memory(int id) {
    shmid_ds status{};
    void* base = shmctl(id, IPC_STAT, &status) == 0 ? shmat(id, nullptr, 0) : MAP_FAILED;  // NOLINT
    if (reinterpret_cast<std::intptr_t>(base) == -1) {
        throw std::system_error(errno, std::generic_category(), "shmat");
    }
    return {static_cast<std::byte*>(base), {cuda_reg::whole_pages(status.shm_segsz)}};
}

}  // namespace vrdma
