// A library with a buffer in it, for a test to open and close.
#include <array>
#include <cstddef>

extern "C" {
std::array<std::byte, std::size_t{256} << 10U> table;
}
