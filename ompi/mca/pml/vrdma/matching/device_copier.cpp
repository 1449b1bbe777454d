#include "matching/device_copier.hpp"

#include <utility>

namespace vrdma::matching {

using cuda_reg::Gpu;

DeviceCopier::DeviceCopier(Transport& transport)
    : transport_(transport),
      services_(transport.services()),
      inbound_(services_.registry, services_.settings.max_message, Access::none),
      outbound_(services_.registry, services_.settings.max_message, Access::none) {}

void DeviceCopier::report_driver() noexcept {
    services_.listener.fail({"driver-failed", {gpu().last_failure()}});
}

void DeviceCopier::begin(Request& request) noexcept {
    DeviceData& data = *request.payload.cuda();
    data = {data.context};
    if (services_.settings.cuda_default_stream &&
        (data.kernel_event = gpu().record_event(*data.context)) == nullptr) {
        data.failed = true;
        report_driver();
    }
}

const std::byte* DeviceCopier::fetch(Request& send) noexcept {
    DeviceData& data = *send.payload.cuda();
    if (data.pieces == 0 && data.fetched == nullptr) {
        ++data.pieces;
        waiting_.push_back({&send, 0, send.payload.size, true});
    }
    return data.pieces == 0 ? data.fetched->data : nullptr;
}

bool DeviceCopier::cancel_fetch(Request& send) noexcept {
    const std::size_t cancelled =
        waiting_.remove_if([&](const Piece& piece) { return piece.request == &send; });
    send.payload.cuda()->pieces -= cancelled;
    return cancelled > 0;
}

void DeviceCopier::write(Request& receive, std::size_t offset, Bytes bytes) noexcept {
    DeviceData& data = *receive.payload.cuda();
    const std::size_t room = receive.payload.size - std::min(offset, receive.payload.size);
    for (bytes = bytes.first(std::min(bytes.size(), room)); !bytes.empty();) {
        const Bytes part = bytes.first(std::min(bytes.size(), services_.settings.max_message));
        Piece& piece = waiting_.emplace_back(Piece{&receive, offset, part.size(), false});
        ++data.pieces;
        if (has_passed_fence(data) && (piece.pinned = inbound_.take(part.size())) != nullptr) {
            copy_bytes(piece.pinned->data, part);
        } else {
            piece.unpinned.assign(part.begin(), part.end());
        }
        offset += part.size();
        bytes = bytes.subspan(part.size());
    }
}

void DeviceCopier::finish(Request& request) noexcept {
    DeviceData& data = *request.payload.cuda();
    data.finishing = true;
    if (data.pieces > 0) {
        return;
    }
    if (data.kernel_event != nullptr) {
        gpu().release(*std::exchange(data.kernel_event, nullptr));
    }
    if (data.fetched != nullptr) {
        cuda_reg::Pool::give(std::exchange(data.fetched, nullptr));
    }
    request.outcome = data.failed ? Outcome::failed : request.outcome;
    transport_.complete(request);
}

bool DeviceCopier::has_passed_fence(DeviceData& data) noexcept {
    const Gpu::State state =
        data.kernel_event != nullptr ? gpu().poll(*data.kernel_event) : Gpu::State::done;
    if (state != Gpu::State::pending && data.kernel_event != nullptr) {
        gpu().release(*std::exchange(data.kernel_event, nullptr));
    }
    if (state == Gpu::State::failed) {
        data.failed = true;
        report_driver();
    }
    return state != Gpu::State::pending;
}

bool DeviceCopier::is_ready(Piece& piece) noexcept {
    if (piece.pinned == nullptr && has_passed_fence(*piece.request->payload.cuda()) &&
        (piece.pinned = (piece.is_fetch ? outbound_ : inbound_).take(piece.size)) != nullptr) {
        copy_bytes(piece.pinned->data, std::exchange(piece.unpinned, {}));
    }
    return piece.pinned != nullptr;
}

/// Takes those that go the same way in the same context as the first.
void DeviceCopier::start_batch(std::list<Piece>& ready) noexcept {
    cuda_reg::GpuContext* context = ready.front().request->payload.cuda()->context;
    const bool fetches = ready.front().is_fetch;
    Batch& batch = batches_.emplace_back();
    blocks_.clear();
    for (auto next = ready.begin(); next != ready.end();) {
        const auto piece = next++;
        const Payload& payload = piece->request->payload;
        if (piece->is_fetch == fetches && payload.cuda()->context == context) {
            plan_copies(blocks_, payload.data, payload.layout(), piece->offset,
                        {piece->pinned->data, piece->size}, fetches);
            batch.pieces.splice(batch.pieces.end(), ready, piece);
        }
    }
    services_.registry.catch_up(context);
    batch.event =
        gpu().copy(*context, fetches ? Gpu::Toward::host : Gpu::Toward::device, blocks_.rows());
}

void DeviceCopier::end(Piece& piece, bool failed) noexcept {
    DeviceData& data = *piece.request->payload.cuda();
    data.failed = data.failed || failed;
    if (piece.is_fetch) {
        data.fetched = piece.pinned;
    } else {
        cuda_reg::Pool::give(piece.pinned);
    }
    if (--data.pieces == 0 && data.finishing) {
        finish(*piece.request);
    }
}

int DeviceCopier::progress() noexcept {
    std::list<Piece> ready;
    for (auto next = waiting_.begin(); next != waiting_.end();) {
        if (const auto piece = next++; is_ready(*piece)) {
            ready.splice(ready.end(), waiting_, piece);
        }
    }
    while (!ready.empty()) {
        start_batch(ready);
    }
    return static_cast<int>(batches_.remove_if([this](Batch& batch) {
        const Gpu::State state =
            batch.event != nullptr ? gpu().poll(*batch.event) : Gpu::State::failed;
        if (state == Gpu::State::pending) {
            return false;
        }
        if (state == Gpu::State::failed) {
            report_driver();
        }
        if (batch.event != nullptr) {
            gpu().release(*batch.event);
        }
        for (Piece& piece : batch.pieces) {
            end(piece, state == Gpu::State::failed);
        }
        return true;
    }));
}

}  // namespace vrdma::matching
