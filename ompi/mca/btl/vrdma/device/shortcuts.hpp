// Transfers of device memory in one copy: by CUDA IPC on a node, and GPUDirect RDMA between nodes.
// One that turns out to be impossible ends with Result::stage.
#pragma once

#include "device/gdr_cache.hpp"
#include "device/ipc_cache.hpp"

namespace vrdma::device {

class Shortcuts {
  public:
    explicit Shortcuts(Staging& staging) : ipc(staging.services), gdr(staging), staging_(staging) {}

    /// Readies new device memory for peers on this node, and with `verbs` for those on that lane.
    void prepare(Memory& memory, bool for_node, Lane* verbs) noexcept;
    /// False if there is no shortcut for this get or put.
    bool start(Transfer& transfer) noexcept;
    /// False if the message makes no sense.
    bool on_grant(Peer& peer, const Grant& grant) noexcept;

    [[nodiscard]] bool idle() const noexcept { return trips_.empty() && gdr.idle() && ipc.idle(); }
    void list_peers(std::vector<Peer*>& peers) const;
    int progress() noexcept;

    IpcCache ipc;
    GdrCache gdr;

  private:
    struct Trip {
        enum class Stage : std::uint8_t { inquiring, own_kernels, on_wire, copying };

        Transfer* transfer = nullptr;
        Stage stage = Stage::own_kernels;
        std::uint64_t inquiry = 0;
        std::shared_ptr<Import> import;
        Copy wire;
        cuda_reg::GpuEvent* event = nullptr;
    };

    [[nodiscard]] std::optional<Way> way_for(const Transfer& transfer) const noexcept;
    /// Returns whether it has ended.
    bool step(Trip& trip) noexcept;
    Result advance(Trip& trip) noexcept;
    Result launch(Trip& trip) noexcept;
    Result land(const Trip& trip) noexcept;

    Staging& staging_;
    std::uint64_t inquiries_made_ = 0;
    std::list<Trip> trips_;
};

}  // namespace vrdma::device
