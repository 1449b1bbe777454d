// All copies between a payload and packed bytes that the transport makes of device memory. None of
// them waits: each goes through pinned memory, once the kernels that came before it have run.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "core/lane.hpp"
#include "core/payload.hpp"

namespace vrdma {

/// A `done` is called once, under the transport's lock: from progress(), or for host memory before
/// the call returns. The user has by then been told of any failure.
class Copier {
  public:
    using Toward = cuda_reg::Gpu::Toward;
    using Done = std::function<void(Result)>;

    explicit Copier(const Services& services);

    /// Notes which kernels a device payload must wait for. The thread that has given it calls this.
    void follow_kernels(Payload& payload) noexcept;
    void forget_kernels(Payload& payload) noexcept;
    /// Pending until those kernels have run.
    Result poll_kernels(Payload& payload) noexcept;
    /// The same, and until the bounce buffers are pinned.
    Result readiness(Payload& payload) noexcept {
        return payload.device == nullptr ? Result::done : device_readiness(payload);
    }

    /// Between a ready payload and a buffer that is pinned or on a device. If the driver refuses,
    /// it returns false, and neither the user nor `done` hears of that.
    bool try_copy(const Payload& payload, std::size_t offset, Bytes packed, bool packs,
                  bool between_devices, Done done) noexcept;
    /// The same, but a refusal is a failure.
    void copy(const Payload& payload, std::size_t offset, Bytes packed, bool packs,
              bool between_devices, const Done& done) noexcept;

    // These two are for the data of messages. All that come in one progress call are one batch.

    /// Of a ready device payload. `take` is a Done that is also shown the bytes. False if there is
    /// no room just now.
    bool read(const Payload& payload, std::size_t offset, std::size_t size,
              std::function<void(Result, Bytes)> take) noexcept;
    /// To a device payload, which must last until `done`. The bytes need not.
    void write(Payload& payload, std::size_t offset, Bytes bytes, Done done) noexcept;

    [[nodiscard]] bool idle() const noexcept { return batches_ == 0 && parcels_ == 0; }
    /// How many writes are waiting for kernels.
    [[nodiscard]] std::size_t behind_kernels() const noexcept { return unready_.size(); }
    int progress() noexcept;

    /// Tells of the driver call that has just failed, and returns Result::failed.
    Result report_driver() noexcept;

  private:
    /// Copies that share an event.
    struct Batch {
        std::vector<Done> done;
        cuda_reg::GpuEvent* event = nullptr;
        cuda_reg::Buffer* slab = nullptr;
        std::size_t used = 0;  // of the slab
    };
    /// The copies of one context and direction. They end in order.
    struct Stream {
        Batch gathering;
        Blocks blocks;  // of that batch
        std::deque<Batch> running;
    };
    using Streams = std::map<std::pair<cuda_reg::GpuContext*, Toward>, Stream>;
    /// A write that cannot start yet.
    struct Parcel {
        Payload* payload;
        std::size_t offset;
        std::vector<std::byte> bytes;
        Done done;
    };

    [[nodiscard]] cuda_reg::Gpu& gpu() const noexcept { return *services_.registry.gpu(); }
    Result device_readiness(Payload& payload) noexcept;
    /// Adds a copy to the batch that is gathering, and returns its room in the slab, or null.
    std::byte* gather(const Payload& payload, std::size_t offset, std::size_t size,
                      bool packs) noexcept;
    /// Takes `done` only if it returns true.
    bool try_write(const Payload& payload, std::size_t offset, Bytes bytes, Done& done) noexcept;
    void launch(Streams::value_type& stream) noexcept;
    int reap(Stream& stream) noexcept;

    const Services& services_;
    cuda_reg::Pool slabs_;
    Streams streams_;
    std::size_t batches_ = 0;  // gathering or running
    std::list<Parcel> unready_;
    std::list<Parcel> without_room_;
    std::size_t parcels_ = 0;
    Blocks blocks_;
};

}  // namespace vrdma
