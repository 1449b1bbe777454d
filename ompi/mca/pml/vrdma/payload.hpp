// From a program's buffer, count and datatype to the bytes that the matching layer moves.
#pragma once

#include "core/memory_checker.hpp"
#include "matching/request.hpp"
#include "ompi/mca/pml/vrdma/ompi.hpp"

namespace vrdma::pml {

/// As the program gave it.
struct Buffer {
    const void* base;
    std::size_t count;
    ompi_datatype_t* type;

    [[nodiscard]] bool has_gaps() const noexcept {
        const auto flags = type->super.flags;
        return (flags & OPAL_DATATYPE_FLAG_NO_GAPS) == 0 && size() > 0 &&
               (count > 1 || (flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) == 0);
    }
    [[nodiscard]] std::size_t size() const noexcept { return count * type->super.size; }
    /// Only if it has no gaps. `base` may be MPI_BOTTOM.
    [[nodiscard]] std::span<std::byte> bytes() const noexcept {
        return {from_wire(to_wire(base) + type->super.true_lb), size()};
    }
};

/// A buffer in use. Only one with gaps, or on a device, needs the convertor.
class Payload final : matching::Packer {
  public:
    Payload();
    Payload(const Payload&) = delete;
    Payload& operator=(const Payload&) = delete;
    ~Payload();

    /// To be called at each start of Open MPI.
    static void decide_on_care() noexcept {
        may_be_on_device_ = ompi::has_accelerator();
        is_checked_ = MemoryChecker::get().is_sanitizer();
        needs_care_ = may_be_on_device_ || is_checked_;
    }

    /// Whether it is host memory with no gaps.
    [[gnu::always_inline]] static bool is_contiguous_host(const Buffer& buffer) noexcept {
        return !buffer.has_gaps() && !(may_be_on_device_ && buffer.size() > 0 &&
                                       ompi::is_on_device(buffer.bytes().data()));
    }
    /// The same, but false under AddressSanitizer, to which only a request shows its buffer.
    [[gnu::always_inline]] static bool needs_no_request(const Buffer& buffer) noexcept {
        return !is_checked_ && is_contiguous_host(buffer);
    }
    /// needs_no_request() without asking the accelerator. Always false while one is active.
    static bool is_known_contiguous_host(const Buffer& buffer) noexcept {
        return (buffer.type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) != 0 && !needs_care_;
    }

    /// For a buffer that is not plain. It holds until close().
    matching::Payload open(const Buffer& buffer, bool for_sending) noexcept;
    void close() noexcept;

  private:
    const Layout& layout() noexcept override;
    std::size_t pack(std::span<std::byte> room) noexcept override;
    void unpack(Bytes data) noexcept override;

    /// Whether any of the buffer is on a device. Sets `device.context` if all of it is in one.
    bool locate(const Buffer& buffer) noexcept;

    static inline bool may_be_on_device_ = false;
    static inline bool is_checked_ = false;
    static inline bool needs_care_ = false;  // for either of those reasons

    ompi_datatype_t* type_ = nullptr;  // retained while it is open
    opal_convertor_t convertor_{};
    Layout layout_;  // made on first need
};

}  // namespace vrdma::pml
