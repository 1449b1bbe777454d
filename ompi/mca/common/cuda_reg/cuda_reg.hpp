// cuda_reg's public interface: host memory that both a GPU and RDMA devices can reach.
// Nothing here locks: calls on a Registry and on all that is built on it must not overlap.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

struct ibv_mr;
struct ibv_pd;

namespace cuda_reg {

class Gpu;
class GpuContext;
class Region;
struct Registration;

/// Keys travel in handles of one size, so there is a cap on protection domains.
inline constexpr std::size_t max_domains = 4;

/// A bit for each protection domain, by its index.
using Domains = std::uint8_t;
inline constexpr Domains all_domains = (1U << max_domains) - 1;

/// What an RDMA device may do with a range. With `none` the range is not shown to verbs at all.
enum class Access : std::uint8_t { none, local_read, local_write, remote_read, remote_write, all };

/// A range that is registered with protection domains of a Registry. It converts to false if the
/// registration failed.
class Pin {
  public:
    explicit operator bool() const noexcept { return counted_ != nullptr; }
    [[nodiscard]] std::uint32_t local_key(std::size_t domain) const noexcept {
        return local_keys_[domain];
    }
    [[nodiscard]] const auto& remote_keys() const noexcept { return remote_keys_; }
    /// The domains for which it has keys.
    [[nodiscard]] Domains domains() const noexcept;

  private:
    friend class Registry;
    struct Deregister {
        void operator()(ibv_mr* registration) const noexcept;
    };
    struct Uncount {
        std::size_t bytes;
        void operator()(std::size_t* total) const noexcept { *total -= bytes; }
    };
    void add(std::size_t domain, ibv_mr* registration) noexcept;

    std::unique_ptr<std::size_t, Uncount> counted_;  // in the Registry's total
    std::array<std::uint32_t, max_domains> local_keys_{};
    std::array<std::uint32_t, max_domains> remote_keys_{};
    std::array<std::unique_ptr<ibv_mr, Deregister>, max_domains> registrations_;
};

struct Options {
    /// Look for libcuda.so.1. Its absence is no error.
    bool load_cuda = true;
    /// Register regions with CUDA, once the program has made a context.
    bool register_with_cuda = true;
    /// Called at most once, with the cause, when CUDA refuses a region. The region stays usable.
    std::function<void(const std::string&)> warn;
    /// A driver that the process has loaded already, to be used in place of loading another.
    std::shared_ptr<Gpu> gpu{};
};

/// Knows the CUDA driver and the protection domains in use. Outlives its Pins, Regions and Pools.
class Registry {
  public:
    explicit Registry(Options options = {});
    Registry(const Registry&) = delete;
    Registry& operator=(const Registry&) = delete;
    ~Registry();

    /// Names the domains, up to max_domains, for all later Pins. They must outlive those Pins.
    void set_domains(const std::vector<ibv_pd*>& domains);
    /// Later Pins leave out this domain, whose device has failed.
    void drop_domain(std::size_t index) noexcept { domains_[index].pd = nullptr; }
    /// Puts a domain at `index`, which is the next free one or was dropped, and registers the
    /// Regions with it. Other Pins stay without it. If that fails, it is left out and errno says
    /// why.
    bool add_domain(std::size_t index, ibv_pd* pd) noexcept;
    /// Those of the Pin's domains that have not been dropped.
    [[nodiscard]] Domains live_domains(const Pin& pin) const noexcept;
    /// Lets devices reorder their accesses to later Pins of host memory that no peer may write to,
    /// and of device memory that is only read. The data is then whole only once its completion has
    /// been seen.
    void set_relaxed_ordering(bool relaxed) noexcept { relaxed_ = relaxed; }
    /// Caps pinned().
    void set_limit(std::size_t bytes) noexcept { limit_ = bytes; }
    /// The bytes that Pins hold, counted as the kernel does: whole pages, once for each domain.
    [[nodiscard]] std::size_t pinned() const noexcept { return pinned_; }
    /// `evict` is asked to give up one Pin when locked memory runs out, and says if it could.
    void set_evictor(std::function<bool()> evict) { evict_ = std::move(evict); }

    /// Has the evictor give up all that it can.
    void evict_all() noexcept;

    /// Registers a range with every domain or with none; errno then says why.
    Pin pin(void* base, std::size_t size, Access access) noexcept;
    /// The same for some domains. One that refuses for another reason than memory is left out.
    Pin pin(void* base, std::size_t size, Access access, Domains wanted) noexcept;
    /// Registers whole pages of device memory, which do not count as pinned(), with each domain
    /// that takes them: through the descriptor `dma_buf` if it can, and else through the peermem
    /// module.
    Pin pin_device(void* base, std::size_t size, Access access, int dma_buf = -1) noexcept;

    /// Registers with CUDA the regions that still wait for it, in `context` or else the calling
    /// thread's. Without either it does nothing: cuda_reg never makes a context.
    void catch_up(GpuContext* context = nullptr) noexcept {
        if (waiting_) {
            register_waiting(context);
        }
    }

    /// From now on only catch_up() starts a registration with CUDA, and on another thread, as that
    /// may wait for running kernels.
    void register_aside() noexcept { aside_ = true; }
    /// Whether the last catch_up() has left a registration under way that is worth waiting for.
    [[nodiscard]] bool is_registering() const noexcept;
    /// From now on no other Regions than arenas are registered with CUDA.
    void register_only_arenas() noexcept { only_arenas_ = true; }

    /// The context that owns `address`, or null for host memory.
    GpuContext* locate(const void* address) noexcept;
    /// The PCI address of the calling thread's GPU, as sysfs spells it. Empty if it has none.
    [[nodiscard]] std::string gpu_address() const;
    /// Null where there is no CUDA driver.
    [[nodiscard]] Gpu* gpu() const noexcept { return gpu_.get(); }

  private:
    friend class Region;
    struct Domain {
        ibv_pd* pd;
        bool has_atomics;
    };

    static unsigned flags_for(const Domain& domain, Access access) noexcept;
    bool make_room(std::size_t bytes) noexcept;
    bool extend(Pin& pin, std::size_t index, void* base, std::size_t size, Access access) noexcept;
    Pin pin_on(Domains wanted, bool needs_all, void* base, std::size_t size,
               Access access) noexcept;
    void enlist(Region& region);
    void delist(Region& region) noexcept;
    void register_waiting(GpuContext* context) noexcept;
    void finish_registration() noexcept;

    Options options_;
    std::shared_ptr<Gpu> gpu_;
    std::shared_ptr<Registration> registration_;  // with CUDA, while one is under way
    std::vector<Domain> domains_;
    std::size_t pinned_ = 0;
    std::size_t limit_ = SIZE_MAX;
    std::function<bool()> evict_;
    std::vector<Region*> regions_;
    std::uint64_t contexts_seen_ = 0;
    bool waiting_ = false;  // or under way
    bool aside_ = false;
    bool only_arenas_ = false;
    bool warned_ = false;
    bool relaxed_ = false;
};

/// Whole pages, registered with verbs at once and with CUDA as soon as there is a context.
class Region {
  public:
    /// Maps zeroed memory, or with a page-aligned `base` adopts memory that outlives the Region.
    /// Throws std::system_error if it cannot be mapped or registered with verbs.
    Region(Registry& registry, std::size_t size, Access access, std::byte* base = nullptr);
    /// The same, for those domains alone.
    Region(Registry& registry, std::size_t size, Access access, std::byte* base, Domains domains);
    /// An arena: adopted memory in which further Regions will lie. Those share its one registration
    /// with CUDA, and it is not shown to verbs itself.
    Region(Registry& registry, std::byte* arena, std::size_t size);
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;
    ~Region();

    [[nodiscard]] std::byte* data() const noexcept { return memory_.get(); }
    [[nodiscard]] std::size_t size() const noexcept { return size_; }
    [[nodiscard]] const Pin& pin() const noexcept { return pin_; }
    /// Whether it has a registration of its own with CUDA.
    [[nodiscard]] bool is_registered_with_cuda() const noexcept {
        return cuda_ == Cuda::registered;
    }

  private:
    friend class Registry;
    enum class Cuda : std::uint8_t { waiting, under_way, registered, refused, in_arena };
    struct Unmap {
        std::size_t size;  // 0 for adopted memory
        void operator()(std::byte* base) const noexcept;
    };

    Registry& registry_;
    std::size_t size_;
    std::unique_ptr<std::byte, Unmap> memory_;
    Pin pin_;
    Cuda cuda_ = Cuda::waiting;
    /// The access with which a domain that is added later registers this Region. With `none` it
    /// does not register it.
    Access later_access_;
    bool is_arena_ = false;
};

class Pool;

/// One of a Pool's equal buffers.
struct Buffer {
    std::byte* data;
    const Pin* pin;
    Pool* pool;
};

/// Equal buffers, cut from Regions that are added as they are needed.
class Pool {
  public:
    struct Shape {
        std::size_t buffer_size;
        std::size_t buffers_per_region;
        std::size_t max_regions;
        Access access;
        /// If set, Regions are laid end to end from here in place of being mapped.
        std::byte* arena = nullptr;
    };

    Pool(Registry& registry, const Shape& shape);
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;

    /// Adds a Region now, so that it is there when locked memory is short. Throws as Region does.
    void grow();

    /// Null if all buffers are out and the pool cannot grow.
    Buffer* take() noexcept {
        if (free_.empty() && !try_to_grow()) {
            return nullptr;
        }
        Buffer* buffer = free_.back();
        free_.pop_back();
        return buffer;
    }
    static void give(Buffer* buffer) noexcept { buffer->pool->free_.push_back(buffer); }

    [[nodiscard]] std::size_t buffer_size() const noexcept { return shape_.buffer_size; }
    /// True if the next take() is likely to fail.
    [[nodiscard]] bool exhausted() const noexcept {
        return free_.empty() && (regions_.size() == shape_.max_regions || rest_ > 0);
    }

  private:
    bool try_to_grow() noexcept;

    Registry& registry_;
    Shape shape_;
    std::deque<Region> regions_;
    std::deque<Buffer> buffers_;
    std::vector<Buffer*> free_;
    unsigned rest_ = 0;  // failed takes to sit out before trying to grow again
};

/// `size` rounded up to whole pages.
std::size_t whole_pages(std::size_t size) noexcept;

}  // namespace cuda_reg
