// What all lanes put on the wire. Ranks share one byte order; a change of any format, a lane's own
// included, raises wire_version.
#pragma once

#include <array>
#include <cassert>
#include <cstdint>
#include <cstring>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <type_traits>

#include "cuda_reg/cuda_reg.hpp"

namespace vrdma {

inline constexpr std::uint32_t wire_version = 17;
inline constexpr std::size_t max_rails = cuda_reg::max_domains;

using cuda_reg::Access;
/// A bit for each rail.
using RailSet = cuda_reg::Domains;
inline constexpr RailSet all_rails = cuda_reg::all_domains;
using Bytes = std::span<const std::byte>;

/// The job in the upper half and the rank in the lower.
using PeerId = std::uint64_t;

constexpr std::uint32_t job_of(PeerId id) {
    return id >> 32U;
}

inline std::string peer_name(PeerId id) {
    return "rank " + std::to_string(id & UINT32_MAX) + " of job " + std::to_string(job_of(id));
}

using Tag = std::uint8_t;

/// Our own messages. They lie in ranges that Open MPI does not use, and it never sees them.
namespace tag {
inline constexpr Tag cts = 0x24;
inline constexpr Tag chunk = 0x25;
inline constexpr Tag chunk_ready = 0x26;
inline constexpr Tag chunk_done = 0x27;
inline constexpr Tag refusal = 0x28;
inline constexpr Tag inquiry = 0x29;
inline constexpr Tag grant = 0x2a;
inline constexpr Tag revocation = 0x2b;
inline constexpr Tag pull = 0x2c;
inline constexpr Tag answer = 0x2d;
inline constexpr Tag execute = 0x2e;
inline constexpr Tag offer = 0x2f;

inline constexpr Tag eager = 0xe0;
inline constexpr Tag synchronous = 0xe1;
inline constexpr Tag rts = 0xe2;
inline constexpr Tag fin = 0xe3;
inline constexpr Tag credit_return = 0xe4;
inline constexpr Tag stalled = 0xe5;
inline constexpr Tag alias = 0xe6;
inline constexpr Tag revoke = 0xe7;
inline constexpr Tag awaiting = 0xe8;
inline constexpr Tag pushed = 0xe9;
inline constexpr Tag piece = 0xea;

inline constexpr Tag access = 0xf8;
inline constexpr Tag reply = 0xf9;
inline constexpr Tag signal = 0xfa;
inline constexpr Tag location = 0xfb;

/// Several of the others in one packet of the verbs lane, which takes them apart.
inline constexpr Tag bundle = 0xfc;
/// The tag with which the TCP lane sends all of its packets through Open MPI's TCP BTL.
inline constexpr Tag tcp = 0xfd;

/// In a ring, a record that points to a message in its writer's pool.
inline constexpr Tag pooled = 0xfe;
/// In a ring, the last record before that grows to its full capacity.
inline constexpr Tag growth = 0xff;

/// Whether it is one of several that carry a long message's data.
constexpr bool is_streamed(Tag tag) {
    return tag == chunk || tag == pushed || tag == piece;
}
/// Whether it belongs to windows.
constexpr bool is_one_sided(Tag tag) {
    return tag >= access && tag <= location;
}

/// Whether it belongs to the matching layer.
constexpr bool is_matching(Tag tag) {
    return tag >= eager && tag <= piece;
}

constexpr bool is_ours(Tag tag) {
    return is_matching(tag) || is_one_sided(tag) || (tag >= cts && tag <= offer);
}
}  // namespace tag

/// Tells a peer how to reach a registered range. Open MPI copies it by value.
struct Handle {
    std::uint64_t id;  // by which to ask the owner, when there is no direct way
    /// The id of the device allocation that the range lies in, if CUDA IPC may open it; else 0.
    std::uint64_t allocation;
    std::array<std::uint32_t, max_rails> keys;
    Access access;
    std::uint8_t on_device;
    std::uint8_t has_keys;
    /// The one rail, counted from 1, whose device runs every atomic operation on the range: no
    /// other is atomic against it, nor is the CPU. With 0 the owner runs them itself.
    std::uint8_t atomic_rail;
    /// No kernel was still to run on this device memory, so its owner need not be asked.
    std::uint8_t kernels_done;
    RailSet barred_rails;  // those with no key, or too far from this device memory
    std::array<std::uint8_t, 2> reserved;
};
static_assert(sizeof(Handle) == 40);

/// An operation on an aligned 64-bit word: an addition, or else a compare-and-swap.
struct Atomic {
    std::uint64_t adds;
    std::uint64_t operand;
    std::uint64_t compare;

    [[nodiscard]] std::uint64_t applied_to(std::uint64_t word) const noexcept {
        if (adds != 0) {
            return word + operand;
        }
        return word == compare ? operand : word;
    }
};

/// A type with no padding, so that no stray bytes of ours leave the process.
template <typename T>
concept WireFormat = std::has_unique_object_representations_v<T>;

template <WireFormat T>
Bytes encode(const T& message) noexcept {
    return std::as_bytes(std::span(&message, 1));
}

/// Empty unless `bytes` has exactly the size of a T.
template <WireFormat T>
std::optional<T> decode(Bytes bytes) noexcept {
    if (bytes.size() != sizeof(T)) {
        return std::nullopt;
    }
    T message;
    std::memcpy(&message, bytes.data(), sizeof(T));
    return message;
}

/// The T that `bytes` starts with. Empty if they are too few.
template <WireFormat T>
std::optional<T> decode_front(Bytes bytes) noexcept {
    return bytes.size() >= sizeof(T) ? decode<T>(bytes.first(sizeof(T))) : std::nullopt;
}

/// As decode_front(), for a caller that has checked the size. Returning an optional would go
/// through memory, which slows a short message.
template <WireFormat T>
T load(Bytes bytes) noexcept {
    assert(bytes.size() >= sizeof(T));
    T message;
    std::memcpy(&message, bytes.data(), sizeof message);
    return message;
}

inline std::uint64_t to_wire(const void* address) noexcept {
    return reinterpret_cast<std::uintptr_t>(address);
}

inline std::byte* from_wire(std::uint64_t address) noexcept {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A random number that cannot be guessed. It is never 0.
inline std::uint64_t make_secret() {
    std::random_device random;
    return (std::uint64_t{random()} << 32U) | random() | 1U;
}

}  // namespace vrdma
