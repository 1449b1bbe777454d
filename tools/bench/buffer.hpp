// Host or device memory that can be filled with a pattern and checked against it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace vrdma::bench {

enum class Place : std::uint8_t { host, device };

/// Where device memory comes from.
enum class Allocator : std::uint8_t { plain, pool, managed };

inline const char* name_of(Place place) {
    return place == Place::host ? "host" : "device";
}

/// No two seeds give the same bytes, and no shift of the bytes gives them again.
void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed);
/// The offset of the first byte that is not as fill_pattern() makes it.
std::optional<std::size_t> find_wrong_byte(std::span<const std::byte> bytes, std::uint64_t seed);

class Buffer {
  public:
    /// Device memory needs a current context. Throws std::runtime_error, as the rest does.
    Buffer(Place place, std::size_t size, Allocator allocator = Allocator::plain);
    /// For memory that the caller has got some other way, and frees.
    Buffer(Place place, std::byte* data, std::size_t size)
        : place_(place), size_(size), data_(data), owns_(false) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer();

    [[nodiscard]] std::byte* data() const { return data_; }
    [[nodiscard]] std::size_t size() const { return size_; }

    void write(std::size_t offset, std::span<const std::byte> bytes);
    void read(std::size_t offset, std::span<std::byte> bytes) const;
    void fill(std::size_t offset, std::size_t size, std::uint64_t seed);
    /// As find_wrong_byte(), counted from `offset`.
    [[nodiscard]] std::optional<std::size_t> check(std::size_t offset, std::size_t size,
                                                   std::uint64_t seed) const;

  private:
    Place place_;
    std::size_t size_;
    std::byte* data_ = nullptr;
    bool owns_ = true;
};

}  // namespace vrdma::bench
