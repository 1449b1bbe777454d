// What a transport needs of the GPU, free of CUDA's types. No call here waits for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace cuda_reg {

/// One of the program's contexts, with our streams and spare events in it.
class GpuContext;
/// A point in a stream.
struct GpuEvent;

class Gpu {
  public:
    enum class Toward : std::uint8_t { host, device };
    enum class State : std::uint8_t { pending, done, failed };

    /// Null where there is no driver. Never initialises CUDA: that is the program's to do.
    static std::unique_ptr<Gpu> load();
    virtual ~Gpu() = default;

    /// Null for host memory, pinned or not.
    virtual GpuContext* owner(const void* address) noexcept = 0;
    /// How many contexts owner() has met.
    [[nodiscard]] virtual std::uint64_t contexts_seen() const noexcept = 0;
    virtual bool has_current_context() noexcept = 0;
    /// That of the calling thread's context, or empty.
    virtual std::string pci_address() = 0;

    /// Page-locks a range for all contexts. A null `context` is the calling thread's.
    virtual bool register_host(GpuContext* context, void* base, std::size_t size) noexcept = 0;
    virtual bool is_registered(void* base) noexcept = 0;
    virtual void unregister_host(void* base) noexcept = 0;

    /// An event that follows the work now on the default stream. Null on failure.
    virtual GpuEvent* mark(GpuContext& context) noexcept = 0;
    /// Starts a copy that waits for no other stream. Null on failure.
    virtual GpuEvent* copy(GpuContext& context, Toward toward, void* to, const void* from,
                           std::size_t size) noexcept = 0;
    virtual State poll(GpuEvent& event) noexcept = 0;
    virtual void release(GpuEvent& event) noexcept = 0;

    /// The driver call that failed last, and its error.
    [[nodiscard]] virtual std::string last_failure() const = 0;
};

}  // namespace cuda_reg
