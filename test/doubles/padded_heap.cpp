// Preloaded into Open MPI 5.0.7's launcher, which destroys one element past the end of an array
// when jobs connect across nodes (connect_release in PRRTE). That element is then harmless zeros.
#include <cstdlib>

extern "C" [[gnu::visibility("default")]] void* malloc(std::size_t size) noexcept {
    constexpr std::size_t padding = 1024;
    return calloc(1, size + padding);
}
