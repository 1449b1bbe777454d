// Loading our kernel, checking it against the CPU, and launching it.
#include <algorithm>
#include <bit>
#include <cassert>
#include <numeric>

#include "cuda_reg/cuda_gpu.hpp"

namespace cuda_reg {
namespace {

/// Empty in a build without nvcc.
constexpr const char* ptx =
#include "kernel_ptx.inc"
    ;

// What each queue has on the device. Its work runs in order, so one of each is enough.
constexpr std::size_t scratch_size = std::size_t{4} << 20U;
constexpr std::size_t tables_size = Table::most_runs * sizeof(kernel::Run);

constexpr std::size_t threads_in_a_block = 256;
constexpr std::size_t most_blocks = 1024;

}  // namespace

std::string CudaGpu::load_kernel(GpuContext& context) {
    if (*ptx == '\0') {
        return "this vrdma was built without nvcc";
    }
    CUmodule module = nullptr;
    const bool is_loaded = beside_captures(context.handle, [&] {
        return ok("cuModuleLoadData", cu_.module_load_data(&module, ptx)) &&
               ok("cuModuleGetFunction",
                  cu_.module_get_function(&context.kernel, module, kernel::entry_name));
    });
    const std::array queues{&context.queues.at(0), &context.queues.at(1), &context.queues.at(2),
                            &context.waited};
    std::byte* memory =
        is_loaded ? allocate(context, queues.size() * (scratch_size + tables_size)) : nullptr;
    if (memory == nullptr) {
        return last_failure();
    }
    context.workspace = extent_of(memory).range;
    for (GpuQueue* queue : queues) {
        queue->scratch = std::exchange(memory, memory + scratch_size + tables_size);
    }
    return check_kernel(context);
}

/// Adds floats to every other word of a buffer, and packs those words by a table that is uploaded.
std::string CudaGpu::check_kernel(GpuContext& context) {
    constexpr std::size_t count = 1000;
    constexpr std::size_t word = sizeof(float);
    const auto few = std::make_shared<Table>();
    const auto many = std::make_shared<Table>();
    few->runs = {{0, 0, word, 2 * word, 0, 0}};
    for (std::size_t i = 0; i < count; ++i) {
        many->runs.push_back({i * word, static_cast<std::int64_t>(2 * i * word), word, 0, 0, 0});
    }
    few->top_count = 1;
    many->top_count = count;
    few->bits = many->bits = word;

    std::vector<float> numbers(2 * count);
    std::iota(numbers.begin(), numbers.end(), 0.5F);
    std::vector<float> sums(count);
    auto* const on_host = reinterpret_cast<std::byte*>(numbers.data());
    std::byte* const buffer = context.queues.front().scratch;  // which nothing uses yet
    const Rows fill{buffer, on_host, 2 * count * word};
    const std::array packings{Packing{few, buffer, 0, on_host, count * word, false, false,
                                      Reduction{kernel::Op::sum, kernel::Type::f32, word}},
                              Packing{many, buffer, 0, reinterpret_cast<std::byte*>(sums.data()),
                                      count * word, true, false}};
    if (!copy_now(context, {{&fill, 1}, packings}, false)) {
        return last_failure();
    }
    for (std::size_t i = 0; i < count; ++i) {
        if (sums[i] != numbers[2 * i] + numbers[i]) {
            return "its result in a first trial was not the CPU's";
        }
    }
    return "";
}

/// Copies a table to the device, and returns its address or 0. When the room is used up it is
/// reused from the start, in stream order behind the launches that still need it.
CUdeviceptr CudaGpu::upload(GpuQueue& queue, const std::shared_ptr<const Table>& table) const {
    if (const auto found = queue.tables.find(table); found != queue.tables.end()) {
        return found->second;
    }
    const auto bytes = std::as_bytes(std::span(table->runs));
    assert(bytes.size() <= tables_size);
    if (queue.tables_used + bytes.size() > tables_size) {
        queue.tables.clear();
        queue.tables_used = 0;
    }
    std::byte* place = queue.scratch + scratch_size + queue.tables_used;
    if (!start(place, bytes.data(), bytes.size(), queue.stream.handle)) {
        return 0;
    }
    queue.tables_used += bytes.size();
    return queue.tables[table] = pointer(place);
}

bool CudaGpu::launch(GpuContext& context, GpuQueue& queue, const Packing& packing) const {
    kernel::Job job{};
    job.base = pointer(packing.base);
    job.packs = packing.packs;
    job.unit = packing.reduction ? packing.reduction->element : packing.alignment();
    assert(job.unit <= packing.alignment());
    job.op = packing.reduction ? packing.reduction->op : kernel::Op::move;
    job.type = packing.reduction ? packing.reduction->type : kernel::Type::u8;
    if (const Table* table = packing.table.get()) {
        job.top_count = table->top_count;
        if (table->runs.size() <= kernel::Job::few_runs) {
            std::ranges::copy(table->runs, std::begin(job.runs));
        } else if ((job.table = upload(queue, packing.table)) == 0) {
            return false;
        }
    }
    const bool is_copied = !packing.packed_on_device;
    CUstream stream = queue.stream.handle;
    for (std::size_t done = 0; done < packing.size; done += job.size) {
        std::byte* const packed = packing.packed + done;
        job.offset = packing.offset + done;
        job.size = std::min(packing.size - done, is_copied ? scratch_size : SIZE_MAX);
        job.packed = pointer(is_copied ? queue.scratch : packed);
        const auto blocks = static_cast<unsigned>(
            std::min((job.size / job.unit - 1) / threads_in_a_block + 1, most_blocks));
        void* argument = &job;
        if ((is_copied && !job.packs && !start(queue.scratch, packed, job.size, stream)) ||
            !ok("cuLaunchKernel",
                cu_.launch_kernel(context.kernel, blocks, 1, 1, threads_in_a_block, 1, 1, 0, stream,
                                  &argument, nullptr)) ||
            (is_copied && job.packs && !start(packed, queue.scratch, job.size, stream))) {
            return false;
        }
    }
    return true;
}

bool CudaGpu::launch(GpuContext& context, GpuQueue& queue,
                     std::span<const Packing> packings) const {
    return std::ranges::all_of(
        packings, [&](const Packing& packing) { return launch(context, queue, packing); });
}

}  // namespace cuda_reg
