// What the two ends of the pipeline share: bounce buffers, and copies between them and a buffer of
// the program's, wherever that lies.
#pragma once

#include "core/memory.hpp"
#include "core/outbox.hpp"
#include "rma/messages.hpp"

namespace vrdma::rma {

/// A get, a put or an atomic operation, on host or device memory.
struct Transfer : Copy {
    Peer* peer = nullptr;
    Memory* memory = nullptr;  // covers `local`, unless this is an atomic operation
    /// Not 0 if this carries out the peer's remote request of that number.
    std::uint64_t request_id = 0;
    TransferPath way = TransferPath::direct;
    bool for_protocol = false;  // and not for the Host
};

class Staging {
  public:
    Staging(const Services& its_services, MemoryTable& its_memories, Outbox& its_outbox)
        : services(its_services), memories(its_memories), outbox(its_outbox) {}

    /// Null if there is none just now.
    cuda_reg::Buffer* take_slot(cuda_reg::Pool& pool) noexcept;
    void give_slot(cuda_reg::Buffer*& slot) noexcept;

    /// A copy between the bytes at `address` of some memory and the `packed` ones of a buffer.
    struct Stretch {
        const Memory& memory;
        std::uint64_t address;
        Bytes packed;
        bool packs;
        bool between_devices = false;
    };
    /// Starts it. While it is pending, poll() `event`.
    Result copy(const Stretch& stretch, cuda_reg::GpuEvent*& event) noexcept;
    /// The same, for a message as the buffer. It returns once that is done.
    Result copy_now(const Stretch& stretch) noexcept;
    Result poll(cuda_reg::GpuEvent*& event) noexcept;

    template <WireFormat Message>
    void tell(Peer& peer, Tag tag, const Message& message) noexcept {
        if (services.settings.trace) [[unlikely]] {
            services.listener.trace(peer, std::string("sends ") + name_of(tag) + " to");
        }
        outbox.post(peer, tag, encode(message));
    }

    [[nodiscard]] bool has_been_freed(const cuda_reg::Allocation& allocation) const noexcept {
        return services.registry.gpu()->allocation_at(from_wire(allocation.base)).id !=
               allocation.id;
    }
    /// Tells of the driver call that has just failed, and returns Result::failed.
    Result report_driver() noexcept;

    const Services& services;
    MemoryTable& memories;
    Outbox& outbox;

  private:
    /// Fills `blocks_`, and returns whether the CPU has done the copy.
    bool plan(const Stretch& stretch) noexcept;

    Blocks blocks_;
};

/// Whether the peer's memory behind `handle` can be copied without its owner's help.
inline bool directly_reachable(Peer& peer, const Handle& handle, Direction direction) noexcept {
    return handle.on_device == 0 && permits(handle.access, direction) &&
           peer.lane.reaches(peer, handle);
}

/// Whether the lane can copy to or from `memory` itself.
inline bool directly_usable(const Lane& lane, const Memory& memory) noexcept {
    return memory.device == nullptr && memory.layout == nullptr &&
           (!lane.traits.needs_registration || memory.pinned.pin != nullptr);
}

}  // namespace vrdma::rma
