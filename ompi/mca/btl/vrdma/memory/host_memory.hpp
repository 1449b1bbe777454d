// The addresses that are known to be host memory, so that the CUDA driver need not be asked.
//
// The main stack, the program's variables and the heap up to its present end can never be a
// device's. For any other page, the driver's answer is remembered until that page is unmapped, or
// until something else is mapped there, as the driver must do to make it a device's.
#pragma once

#include <array>
#include <atomic>

#include "memory/mappings.hpp"

extern "C" void* __curbrk;  // NOLINT(bugprone-reserved-identifier): glibc's end of the heap

namespace vrdma {

/// Any thread may make any call, unless its comment says otherwise.
class HostMemory {
  public:
    /// Finds the stack, the variables and the heap. No other thread may be making calls.
    void survey();
    /// Pages are remembered only while there are hooks that call forget(). No other thread may be
    /// calling contains() or remember().
    void rely_on_hooks(bool are_in) noexcept;

    /// True if the address is known to be host memory. Otherwise the driver must be asked.
    [[nodiscard, gnu::always_inline]] bool contains(const void* address) const noexcept {
        const auto number = reinterpret_cast<std::uintptr_t>(address);
        const std::uint64_t page = number / page_size;
        return (number >= heap_start_ && address < __atomic_load_n(&__curbrk, __ATOMIC_RELAXED)) ||
               pages_[slot_of(page)].load(std::memory_order_relaxed) == ~page ||
               stack_.contains(address) || variables_.contains(address);
    }
    /// Notes that the driver has called this address host memory. The caller's buffer must be in
    /// use.
    void remember(const void* address) noexcept;
    /// Forgets pages that are being unmapped or replaced. It neither allocates nor waits, as
    /// munmap() calls it.
    void forget(AddressRange range) noexcept;

  private:
    /// The smallest page that any processor has. A larger page counts as several of these.
    static constexpr std::uint64_t page_size = 4096;
    static constexpr unsigned slot_bits = 11;

    /// Hashes a page number. Buffers often lie a power of two apart, and the multiplication spreads
    /// them out.
    static std::size_t slot_of(std::uint64_t page) noexcept {
        return page * 0x9e3779b97f4a7c15U >> (64 - slot_bits);
    }
    bool is_anonymous(std::uint64_t address) noexcept;

    /// Private anonymous mappings. One that has lost any page has an `end` of 0.
    struct Mapping {
        std::atomic<std::uint64_t> start;
        std::atomic<std::uint64_t> end;
    };

    std::uint64_t heap_start_ = UINT64_MAX;
    bool is_hooked_ = false;
    AddressRange stack_{};
    AddressRange variables_{};
    /// Each slot holds the complement of a page's number, so that 0 means that it is empty.
    std::array<std::atomic<std::uint64_t>, 1U << slot_bits> pages_{};
    std::atomic<bool> has_pages_ = false;
    std::atomic<std::uint64_t> losses_ = 0;  // calls to forget()

    std::atomic<bool> is_learning_ = false;  // a thread is in remember(), and has the rest
    std::array<Mapping, 64> anonymous_{};
    std::size_t next_anonymous_ = 0;
    std::uint64_t debt_ = 0;
};

/// Open MPI asks about addresses before the transport starts and after it has gone.
inline constinit HostMemory host_memory;

}  // namespace vrdma
