// Stands in for the kernel's part of GPUDirect RDMA, between the stand-in libcuda and any
// libibverbs: device addresses are registered as the host pages that lie behind them.
//
// VRDMA_STANDIN_GDR names what the machine has: dma-buf or peermem. Otherwise it has neither.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "doubles/libcuda/standin.hpp"

namespace {

bool has(std::string_view way) {
    const char* text = std::getenv("VRDMA_STANDIN_GDR");
    return text != nullptr && text == way;
}

void* window(const void* address, std::size_t size) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    return reinterpret_cast<decltype(&standin_window)>(dlsym(driver, "standin_window"))(address,
                                                                                        size);
}

ibv_mr* register_host(ibv_pd* pd, void* pages, std::size_t size, std::uint64_t iova,
                      unsigned access) {
    return reinterpret_cast<decltype(&ibv_reg_mr_iova2)>(dlsym(RTLD_NEXT, "ibv_reg_mr_iova2"))(
        pd, pages, size, iova, access);
}

}  // namespace

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova,
                         unsigned access) {
    void* pages = window(addr, length);
    if (pages != nullptr && !has("peermem")) {
        errno = EFAULT;
        return nullptr;
    }
    return register_host(pd, pages != nullptr ? pages : addr, length, iova, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova,
                          int fd, int access) {
    std::byte* base = nullptr;
    if (!has("dma-buf") || pread(fd, &base, sizeof base, 0) != sizeof base) {
        errno = EOPNOTSUPP;
        return nullptr;
    }
    return register_host(pd, window(base + offset, length), length, iova, access);
}
