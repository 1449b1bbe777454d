#include "bench/driver_calls.hpp"

#include <mpi.h>

#include <atomic>
#include <cstdio>

#include "bench/spinner.hpp"
#include "bench/world.hpp"

namespace vrdma::bench {
namespace {

constexpr std::size_t buffer_size = std::size_t{4} << 20U;

struct IpcHandle {
    std::array<char, 64> bytes;
};

/// CUDA_MEMCPY2D.
struct Copy2D {
    struct Side {
        std::size_t x = 0;
        std::size_t y = 0;
        int type = 4;  // unified
        const void* host = nullptr;
        const void* address;
        void* array = nullptr;
        std::size_t pitch;
    };
    Side from;
    Side to;
    std::size_t width;
    std::size_t height;
};

/// A call with no search by name. It returns CUDA's error code.
template <typename... Arguments>
auto bind(const char* name, Arguments... arguments) {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(cuda::find(name));
    return [=] { return function != nullptr ? function(arguments...) : -1; };
}

class Timer {
  public:
    explicit Timer(const Options& options) : rounds_(options.iterations.value_or(200)) {}

    template <typename Call>
    void operator()(const char* name, Call call, std::size_t most_rounds = SIZE_MAX) const {
        const std::size_t rounds = std::min(rounds_, most_rounds);
        int errors = call();
        cuda::call("cuCtxSynchronize");
        const double start = MPI_Wtime();
        for (std::size_t round = 0; round < rounds; ++round) {
            errors |= call();
        }
        const double micros = (MPI_Wtime() - start) * 1e6 / static_cast<double>(rounds);
        cuda::call("cuCtxSynchronize");
        errors == 0 ? std::printf("%-40s%12.3f\n", name, micros)
                    : std::printf("%-40s%12s\n", name, "refused");
    }

  private:
    std::size_t rounds_;
};

void time_queries(const Timer& time, const Buffer& device, const Buffer& host) {
    // Those that vrdma asks for, by CUDA's numbers.
    std::array names{2, 1, 8, 9, 7, 11, 12, 10};
    std::array<std::uint64_t, names.size()> answers{};
    std::array<void*, names.size()> slots{};
    for (std::size_t i = 0; i < slots.size(); ++i) {
        slots.at(i) = &answers.at(i);
    }
    const auto ask = [&](const Buffer& buffer) {
        return bind("cuPointerGetAttributes", unsigned{names.size()}, names.data(), slots.data(),
                    buffer.data());
    };
    time("cuPointerGetAttributes/device", ask(device));
    time("cuPointerGetAttributes/host", ask(host));
    void* context = nullptr;
    time("cuCtxGetCurrent", bind("cuCtxGetCurrent", &context));
    time("cuCtxGetId", bind("cuCtxGetId", context, answers.data()));
    time("cuCtxPushCurrent+Pop",
         [push = bind("cuCtxPushCurrent_v2", context), pop = bind("cuCtxPopCurrent_v2", &context)] {
             return push() != 0 ? 1 : pop();
         });
    constexpr std::uintptr_t per_thread_stream = 2;
    time("cuStreamIsCapturing", bind("cuStreamIsCapturing", per_thread_stream, answers.data()));
    int mode = 0;
    time("cuThreadExchangeStreamCaptureMode", bind("cuThreadExchangeStreamCaptureMode", &mode));
}

void time_streams(const Timer& time, const Buffer& device, const Buffer& pinned) {
    constexpr unsigned non_blocking = 1;
    constexpr unsigned no_timing = 2;
    constexpr int not_ready = 600;
    void* stream = nullptr;
    void* event = nullptr;
    std::byte* flag_on_device = nullptr;
    cuda::call("cuStreamCreate", &stream, non_blocking);
    cuda::call("cuEventCreate", &event, no_timing);
    cuda::call("cuMemHostGetDevicePointer_v2", &flag_on_device, pinned.data(), 0U);

    const auto copy = bind("cuMemcpyAsync", pinned.data() + 64, device.data(), 8UL, stream);
    const auto record = bind("cuEventRecord", event, stream);
    const auto query = bind("cuEventQuery", event);
    const auto raise = bind("cuStreamWriteValue32_v2", stream, flag_on_device, 1U, 0U);
    const auto wait = bind("cuStreamSynchronize", stream);
    const Copy2D column{{.address = device.data(), .pitch = 72},
                        {.address = pinned.data() + 64, .pitch = 8},
                        8,
                        16'384};
    const auto copy_column = bind("cuMemcpy2DAsync_v2", &column, stream);
    const Spinner spinner;
    const auto launch = [&] {
        spinner.launch(0, stream);
        return 0;
    };
    time("cuMemcpyAsync", copy);
    time("cuMemcpy2DAsync", copy_column, 20);
    time("cuLaunchKernel", launch);
    time("cuEventRecord", record);
    time("cuEventQuery", query);
    time("cuStreamWriteValue32", raise);
    time("copy-of-8-bytes+event", [&] {
        int result = copy() != 0 || record() != 0 ? 1 : not_ready;
        while (result == not_ready) {
            result = query();
        }
        return result;
    });
    time("copy-of-8-bytes+flag", [&] {
        const std::atomic_ref flag(*reinterpret_cast<std::uint32_t*>(pinned.data()));
        flag = 0;
        const bool has_failed = copy() != 0 || raise() != 0;
        while (!has_failed && flag == 0) {
        }
        return has_failed ? 1 : 0;
    });
    time("copy-of-8-bytes+synchronize", [&] { return copy() != 0 ? 1 : wait(); });
    time(
        "2-D-copy-of-16384-doubles+synchronize", [&] { return copy_column() != 0 ? 1 : wait(); },
        20);
    time("launch+synchronize", [&] { return launch() + wait(); });
}

}  // namespace

void time_driver_calls(const Options& options, int rank) {
    const Buffer device(Place::device, buffer_size);
    IpcHandle handle{};
    const auto share = bind("cuIpcGetMemHandle", &handle, device.data());
    share();
    MPI_Bcast(&handle, sizeof handle, MPI_BYTE, 1, world);
    if (rank == 0) {
        constexpr unsigned mapped = 2;
        constexpr std::size_t few = 5;
        const Timer time(options);
        const Buffer host(Place::host, buffer_size);
        time_queries(time, device, host);
        const auto pin = bind("cuMemHostRegister_v2", host.data(), buffer_size, mapped);
        const auto unpin = bind("cuMemHostUnregister", host.data());
        time(
            "cuMemHostRegister+Unregister/4MiB", [&] { return pin() != 0 ? 1 : unpin(); }, few);
        void* address = nullptr;
        const auto allocate = bind("cuMemAlloc_v2", &address, buffer_size);
        time(
            "cuMemAlloc+Free/4MiB",
            [&] { return allocate() != 0 ? 1 : bind("cuMemFree_v2", address)(); }, few);
        const auto open = bind("cuIpcOpenMemHandle_v2", &address, handle, 1U);
        time(
            "cuIpcOpenMemHandle+Close",
            [&] { return open() != 0 ? 1 : bind("cuIpcCloseMemHandle", address)(); }, few);
        time("cuIpcGetMemHandle", share);
        pin();
        time_streams(time, device, host);
        unpin();
    }
    MPI_Barrier(world);
}

}  // namespace vrdma::bench
