// The copies between device buffers and messages that carry their data. None of them waits: each
// goes through pinned memory once its kernels have run, in one batch with all that are ready.
#pragma once

#include <list>

#include "engine/transport.hpp"
#include "matching/request.hpp"

namespace vrdma::matching {

/// All calls are made under the transport's lock, for requests whose payload has cuda().
class DeviceCopier {
  public:
    explicit DeviceCopier(Transport& transport);

    /// Notes which kernels the request must wait for. The thread that starts it calls this.
    void begin(Request& request) noexcept;
    /// The data of a short send on the host, or null if that is yet to come.
    const std::byte* fetch(Request& send) noexcept;
    /// Gives that up, unless the copy has started.
    bool cancel_fetch(Request& send) noexcept;
    /// Keeps a copy of the bytes, for that place in the receive's buffer.
    void write(Request& receive, std::size_t offset, Bytes bytes) noexcept;
    /// Completes the request once its copies are over.
    void finish(Request& request) noexcept;

    [[nodiscard]] bool idle() const noexcept { return waiting_.empty() && batches_.empty(); }
    int progress() noexcept;
    template <typename Visit>
    void for_each_waiting(Visit visit) const {
        for (const Piece& piece : waiting_) {
            visit(*piece.request);
        }
    }

  private:
    struct Piece {
        Request* request;
        std::size_t offset;
        std::size_t size;
        bool is_fetch;
        cuda_reg::Buffer* pinned = nullptr;
        /// In its place, while the buffer's kernels run or the pools are empty.
        std::vector<std::byte> unpinned{};
    };
    struct Batch {
        std::list<Piece> pieces;
        cuda_reg::GpuEvent* event = nullptr;
    };

    [[nodiscard]] cuda_reg::Gpu& gpu() const noexcept { return *services_.registry.gpu(); }
    bool has_passed_fence(DeviceData& data) noexcept;
    bool is_ready(Piece& piece) noexcept;
    void start_batch(std::list<Piece>& ready) noexcept;
    void end(Piece& piece, bool failed) noexcept;
    void report_driver() noexcept;

    Transport& transport_;
    const Services& services_;
    SizedPools inbound_;
    /// Apart from those, so that sends which wait for a peer never hold up a receive.
    SizedPools outbound_;
    std::list<Piece> waiting_;
    std::list<Batch> batches_;
    Blocks blocks_;
};

}  // namespace vrdma::matching
