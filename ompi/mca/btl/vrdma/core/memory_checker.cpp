#include "core/memory_checker.hpp"

#include <dlfcn.h>

#include <string_view>

namespace vrdma {

const MemoryChecker& MemoryChecker::get() noexcept {
    static const MemoryChecker checker;
    return checker;
}

MemoryChecker::MemoryChecker() noexcept
    : read_(reinterpret_cast<Check*>(dlsym(RTLD_DEFAULT, "__asan_loadN"))),
      write_(reinterpret_cast<Check*>(dlsym(RTLD_DEFAULT, "__asan_storeN"))) {
    // Valgrind starts a program with a library of its core's and one of its tool's.
    if (const char* preloaded = std::getenv("LD_PRELOAD")) {
        is_valgrind_ = std::string_view(preloaded).find("vgpreload_core") != std::string::npos;
        is_memcheck_ = std::string_view(preloaded).find("vgpreload_memcheck") != std::string::npos;
    }
}

}  // namespace vrdma
