#include "bench/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "bench/cuda.hpp"

namespace vrdma::bench {
namespace {

constexpr std::size_t word = sizeof(std::uint64_t);

std::uint64_t pattern_word(std::uint64_t seed, std::size_t offset) {
    const std::uint64_t mixed = (seed * 0xd1342543de82ef95 + offset + 1) * 0x9e3779b97f4a7c15;
    return mixed ^ mixed >> 32U;
}

}  // namespace

void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed) {
    std::size_t offset = 0;
    for (; offset + word <= bytes.size(); offset += word) {
        const std::uint64_t value = pattern_word(seed, offset);
        std::memcpy(&bytes[offset], &value, word);
    }
    const std::uint64_t last = pattern_word(seed, offset);
    std::copy_n(reinterpret_cast<const std::byte*>(&last), bytes.size() - offset,
                bytes.subspan(offset).begin());
}

std::optional<std::size_t> find_wrong_byte(std::span<const std::byte> bytes, std::uint64_t seed) {
    for (std::size_t offset = 0; offset < bytes.size(); offset += word) {
        const std::uint64_t value = pattern_word(seed, offset);
        if (offset + word <= bytes.size() && std::memcmp(&bytes[offset], &value, word) == 0) {
            continue;
        }
        const auto found = bytes.subspan(offset, std::min(word, bytes.size() - offset));
        const auto wrong = std::ranges::mismatch(found, std::as_bytes(std::span(&value, 1))).in1;
        if (wrong != found.end()) {
            return offset + static_cast<std::size_t>(wrong - found.begin());
        }
    }
    return std::nullopt;
}

Buffer::Buffer(Place place, std::size_t size, Allocator allocator) : place_(place), size_(size) {
    if (place == Place::device) {
        if (allocator == Allocator::pool) {
            cuda::call("cuMemAllocAsync", &data_, size + 1, nullptr);
        } else if (allocator == Allocator::managed) {
            cuda::call("cuMemAllocManaged", &data_, size + 1, 1U);  // for any stream
        } else {
            cuda::call("cuMemAlloc_v2", &data_, size + 1);
        }
        return;
    }
    void* pages =
        mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
        throw std::runtime_error("cannot allocate " + std::to_string(size) + " bytes");
    }
    data_ = static_cast<std::byte*>(pages);
}

Buffer::~Buffer() {
    if (!owns_) {
        return;
    }
    try {
        if (place_ == Place::device) {
            cuda::call("cuMemFree_v2", data_);
        } else {
            munmap(data_, size_ + 1);
        }
    } catch (const std::runtime_error&) {
        return;  // the context has gone, and the memory with it
    }
}

void Buffer::write(std::size_t offset, std::span<const std::byte> bytes) {
    if (place_ == Place::host) {
        std::copy_n(bytes.data(), bytes.size(), data_ + offset);
    } else if (!bytes.empty()) {
        cuda::call("cuMemcpyHtoD_v2", data_ + offset, bytes.data(), bytes.size());
        cuda::call("cuCtxSynchronize");  // from pageable memory, the copy may still be under way
    }
}

void Buffer::read(std::size_t offset, std::span<std::byte> bytes) const {
    if (place_ == Place::host) {
        std::copy_n(data_ + offset, bytes.size(), bytes.begin());
    } else if (!bytes.empty()) {
        cuda::call("cuMemcpyDtoH_v2", bytes.data(), data_ + offset, bytes.size());
    }
}

void Buffer::fill(std::size_t offset, std::size_t size, std::uint64_t seed) {
    if (place_ == Place::host) {
        fill_pattern({data_ + offset, size}, seed);
        return;
    }
    std::vector<std::byte> bytes(size);
    fill_pattern(bytes, seed);
    write(offset, bytes);
}

std::optional<std::size_t> Buffer::check(std::size_t offset, std::size_t size,
                                         std::uint64_t seed) const {
    if (place_ == Place::host) {
        return find_wrong_byte({data_ + offset, size}, seed);
    }
    std::vector<std::byte> bytes(size);
    read(offset, bytes);
    return find_wrong_byte(bytes, seed);
}

}  // namespace vrdma::bench
