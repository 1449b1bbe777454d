#include "core/copier.hpp"

#include <utility>

namespace vrdma {

using cuda_reg::Gpu;

Copier::Copier(const Services& services)
    : services_(services),
      slabs_(services.registry,
             services.arena.cut(services.settings.slab_size(), Settings::slabs, Access::none)) {}

Result Copier::report_driver() noexcept {
    services_.listener.fail({"driver-failed", {gpu().last_failure()}});
    return Result::failed;
}

void Copier::follow_kernels(Payload& payload) noexcept {
    if (services_.settings.cuda_default_stream &&
        (payload.kernels = gpu().record_event(*payload.device)) == nullptr) {
        payload.broken = true;
        report_driver();
    }
}

void Copier::forget_kernels(Payload& payload) noexcept {
    if (payload.kernels != nullptr) {
        gpu().release(*std::exchange(payload.kernels, nullptr));
    }
}

Result Copier::poll_kernels(Payload& payload) noexcept {
    if (payload.kernels != nullptr) {
        const Gpu::State state = gpu().poll(*payload.kernels);
        if (state == Gpu::State::pending) {
            return Result::pending;
        }
        forget_kernels(payload);
        if (state == Gpu::State::failed) {
            payload.broken = true;
            report_driver();
        }
    }
    return payload.broken ? Result::failed : Result::done;
}

Result Copier::device_readiness(Payload& payload) noexcept {
    services_.registry.catch_up(payload.device);
    const Result kernels = poll_kernels(payload);
    return kernels == Result::done && services_.registry.is_registering() ? Result::pending
                                                                          : kernels;
}

bool Copier::try_copy(const Payload& payload, std::size_t offset, Bytes packed, bool packs,
                      bool between_devices, Done done) noexcept {
    if (payload.device == nullptr) {
        packs ? payload.pack(offset, {const_cast<std::byte*>(packed.data()), packed.size()})
              : payload.unpack(offset, packed);
        done(Result::done);
        return true;
    }
    const Toward by_host = packs ? Toward::host : Toward::device;
    const Toward toward = between_devices ? Toward::other_device : by_host;
    blocks_.clear();
    payload.plan(blocks_, offset, packed, packs);
    cuda_reg::GpuEvent* event = gpu().copy(*payload.device, toward, blocks_.rows());
    if (event != nullptr) {
        streams_[{payload.device, toward}].running.push_back({{std::move(done)}, event});
        ++batches_;
    }
    return event != nullptr;
}

void Copier::copy(const Payload& payload, std::size_t offset, Bytes packed, bool packs,
                  bool between_devices, const Done& done) noexcept {
    if (!try_copy(payload, offset, packed, packs, between_devices, done)) {
        done(report_driver());
    }
}

std::byte* Copier::gather(const Payload& payload, std::size_t offset, std::size_t size,
                          bool packs) noexcept {
    assert(size <= slabs_.buffer_size());
    auto& entry =
        *streams_.try_emplace({payload.device, packs ? Toward::host : Toward::device}).first;
    Batch& batch = entry.second.gathering;
    if (batch.used + size > slabs_.buffer_size()) {
        launch(entry);
    }
    if (batch.slab == nullptr) {
        batch.slab = slabs_.take();
        if (batch.slab == nullptr) {
            return nullptr;
        }
        ++batches_;
    }
    std::byte* room = batch.slab->data + std::exchange(batch.used, batch.used + size);
    payload.plan(entry.second.blocks, offset, {room, size}, packs);
    return room;
}

bool Copier::read(const Payload& payload, std::size_t offset, std::size_t size,
                  std::function<void(Result, Bytes)> take) noexcept {
    const std::byte* room = gather(payload, offset, size, true);
    if (room != nullptr) {
        streams_[{payload.device, Toward::host}].gathering.done.emplace_back(
            [take = std::move(take), room, size](Result result) {
                take(result, {room, size});
            });
    }
    return room != nullptr;
}

bool Copier::try_write(const Payload& payload, std::size_t offset, Bytes bytes,
                       Done& done) noexcept {
    std::byte* room = gather(payload, offset, bytes.size(), false);
    if (room != nullptr) {
        copy_bytes(room, bytes);
        streams_[{payload.device, Toward::device}].gathering.done.push_back(std::move(done));
    }
    return room != nullptr;
}

void Copier::write(Payload& payload, std::size_t offset, Bytes bytes, Done done) noexcept {
    const bool is_ready = readiness(payload) == Result::done;
    if (!is_ready || !without_room_.empty() || !try_write(payload, offset, bytes, done)) {
        (is_ready ? without_room_ : unready_)
            .push_back({&payload, offset, {bytes.begin(), bytes.end()}, std::move(done)});
        ++parcels_;
    }
}

void Copier::launch(Streams::value_type& stream) noexcept {
    auto& [key, state] = stream;
    Batch& batch = state.running.emplace_back(std::exchange(state.gathering, {}));
    batch.event = gpu().copy(*key.first, key.second, state.blocks.rows());
    state.blocks.clear();
    if (batch.event == nullptr) {
        report_driver();
    }
}

int Copier::reap(Stream& stream) noexcept {
    int count = 0;
    for (; !stream.running.empty(); ++count) {
        Result result = Result::failed;
        if (cuda_reg::GpuEvent* event = stream.running.front().event) {
            const Gpu::State state = gpu().poll(*event);
            if (state == Gpu::State::pending) {
                break;
            }
            gpu().release(*event);
            result = state == Gpu::State::done ? Result::done : report_driver();
        }
        const Batch batch = std::move(stream.running.front());
        stream.running.pop_front();
        --batches_;
        for (const Done& done : batch.done) {
            done(result);
        }
        if (batch.slab != nullptr) {
            cuda_reg::Pool::give(batch.slab);
        }
    }
    return count;
}

int Copier::progress() noexcept {
    int count = poll_in_turn(unready_, [this](Parcel& parcel) {
        const Result state = readiness(*parcel.payload);
        if (state == Result::done) {
            without_room_.push_back(std::move(parcel));
        } else if (state == Result::failed) {
            --parcels_;
            parcel.done(state);
        }
        return state != Result::pending;
    });
    for (; !without_room_.empty(); without_room_.pop_front(), --parcels_) {
        Parcel& parcel = without_room_.front();
        if (!try_write(*parcel.payload, parcel.offset, parcel.bytes, parcel.done)) {
            break;
        }
    }
    for (auto& stream : streams_) {
        if (stream.second.gathering.slab != nullptr) {
            launch(stream);
        }
        count += reap(stream.second);
    }
    return count;
}

}  // namespace vrdma
