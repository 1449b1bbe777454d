// A send or a receive, as the matching layer's caller hands it over.
#pragma once

#include "core/copy.hpp"
#include "core/layout.hpp"
#include "engine/protocol.hpp"
#include "matching/list.hpp"
#include "matching/messages.hpp"

namespace vrdma::matching {

inline constexpr int any_source = -1;
/// Matches no negative tag: those belong to collectives.
inline constexpr int any_tag = -1;

/// A request's buffer in a GPU's memory, and how far the DeviceCopier has come with it.
struct DeviceData {
    cuda_reg::GpuContext* context = nullptr;  // null if it is not on a CUDA device
    cuda_reg::GpuEvent* kernel_event =
        nullptr;                          // follows the kernels before the call; null once reached
    unsigned pieces = 0;                  // that are yet to be copied
    cuda_reg::Buffer* fetched = nullptr;  // holds a short send's data, once `pieces` is 0
    bool finishing = false;               // the request ends with its last piece
    bool failed = false;
};

/// Moves data that has gaps or lies on a device, from front to back. Called under the lock.
class Packer {
  public:
    /// Only for data with gaps.
    virtual const Layout& layout() noexcept = 0;
    /// Returns how much it packed: all of `room` if that is the rest of the data, and else some.
    virtual std::size_t pack(std::span<std::byte> room) noexcept = 0;
    virtual void unpack(Bytes data) noexcept = 0;

    DeviceData device;

  protected:
    ~Packer() = default;
};

struct Payload {
    std::byte* data = nullptr;  // null if it has gaps, or is on a device that is not CUDA's
    std::size_t size = 0;
    Packer* packer = nullptr;  // null for host memory without gaps
    bool on_device = false;

    /// Null unless it is on a CUDA device. That of another maker goes through the packer.
    [[nodiscard]] DeviceData* cuda() const noexcept {
        return on_device && packer->device.context != nullptr ? &packer->device : nullptr;
    }
    [[nodiscard]] const Layout* layout() const noexcept {
        return data == nullptr ? &packer->layout() : nullptr;
    }

    /// Copies all of it out.
    void read(std::span<std::byte> room) const noexcept {
        assert(room.size() == size);
        if (packer != nullptr) {
            packer->pack(room);
        } else {
            copy_bytes(room.data(), {data, size});
        }
    }
    /// Copies in those of the bytes that fit. They follow those of the last call.
    void write(std::size_t offset, Bytes bytes) const noexcept {
        if (offset >= size) {
            return;
        }
        bytes = bytes.first(std::min(bytes.size(), size - offset));
        if (packer != nullptr) [[unlikely]] {
            packer->unpack(bytes);
        } else {
            copy_bytes(data + offset, bytes);
        }
    }
};

enum class Outcome : std::uint8_t { done, truncated, cancelled, failed, revoked };

/// What a receive or a probe has found.
struct Status {
    int source = any_source;
    int tag = any_tag;
    std::size_t size = 0;
};

struct Context;

/// The caller fills in the first group and Completion::notify, and leaves it alone until notified.
struct Request : Completion, Link<0> {
    Context* context = nullptr;
    int rank = 0;
    int tag = 0;
    Payload payload;
    bool synchronous = false;
    bool blocking = false;  // the caller stays in MPI until it has ended

    bool is_send = false;
    bool is_deferred = false;  // a send that is out of credit, and has yet to be asked for its data
    Outcome outcome = Outcome::done;
    Status status;  // of a receive, with the size that it took

    /// The place of a posted receive in the order of posting, once it is in the index; else 0.
    std::uint64_t sequence = 0;
    std::uint32_t first_seen = 0;  // by the report's observer; 0 until then
    std::size_t sent = 0;          // of an eager send that goes in pieces
};

}  // namespace vrdma::matching
