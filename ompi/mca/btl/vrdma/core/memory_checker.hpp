// Valgrind's Memcheck or AddressSanitizer, if the program runs under one. Neither sees a write that
// another process or an RDMA device makes, and AddressSanitizer does not see our inlined copies.
#pragma once

#include "core/wire.hpp"

namespace vrdma {

class MemoryChecker {
  public:
    static const MemoryChecker& get() noexcept;

    [[nodiscard]] bool is_sanitizer() const noexcept { return write_ != nullptr; }
    [[nodiscard]] bool is_present() const noexcept { return is_memcheck_ || is_sanitizer(); }
    /// Whether the program runs under any of Valgrind's tools.
    [[nodiscard]] bool is_valgrind() const noexcept { return is_valgrind_; }

    /// These two make AddressSanitizer report an error if the program may not use these bytes.
    void check_read(Bytes bytes) const noexcept { check(read_, bytes); }
    void check_write(Bytes bytes) const noexcept { check(write_, bytes); }
    /// To be called before something outside this process fills the bytes. It writes them itself,
    /// so that a checker finds any overrun, and takes them for initialised.
    void expect_outside_write(std::span<std::byte> bytes) const noexcept {
        if (is_present()) [[unlikely]] {
            std::memset(bytes.data(), 0, bytes.size());
        }
    }

  private:
    using Check = void(const void* address, std::size_t size);

    MemoryChecker() noexcept;
    static void check(Check* function, Bytes bytes) noexcept {
        if (function != nullptr && !bytes.empty()) [[unlikely]] {
            function(bytes.data(), bytes.size());
        }
    }

    Check* read_;
    Check* write_;
    bool is_valgrind_ = false;
    bool is_memcheck_ = false;
};

}  // namespace vrdma
