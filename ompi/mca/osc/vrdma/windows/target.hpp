// A rank as the target of a window: it carries out accesses in the order of their arrival, and
// tells peers where its memory is. The transport's lock is what makes an access atomic, and the
// rank's own come this way too. Any thread that makes progress does this work.
#pragma once

#include "ompi/mca/osc/vrdma/windows/effects.hpp"

namespace vrdma::windows {

class Target {
  public:
    explicit Target(ProtocolFace transport) : transport_(transport) {}

    /// The caller holds the lock, as for all calls here.
    static Error attach(Window& window, const Payload& memory) noexcept;
    Error detach(Window& window, const void* base) noexcept;

    /// Returns false for a malformed message.
    bool on_access(Partner& from, Bytes message) noexcept;
    void on_locate(Partner& from, const Signal& signal) noexcept;

    [[nodiscard]] bool idle() const noexcept { return with_jobs_.empty(); }
    int progress() noexcept;

  private:
    /// Null unless one region holds the whole range.
    static Region* region_of(Window& window, std::uint64_t address, std::uint64_t size) noexcept;
    /// Empty unless one region holds the range, or several of host memory that adjoin.
    static std::optional<Payload> memory_at(Window& window, std::uint64_t address,
                                            std::uint64_t size) noexcept;
    /// Where the access goes. Empty if that is outside the window. If it has rows, the payload uses
    /// that layout.
    static std::optional<Payload> place_of(Window& window, Bytes message, Layout& layout) noexcept;
    [[gnu::noinline]] static std::optional<Payload> place_of_rows(Window& window, Bytes message,
                                                                  Layout& layout) noexcept;

    void apply_on_host(Partner& from, Bytes message, const Payload& target) noexcept;
    void reply(Partner& to, const AccessHead& access, const Payload& old_data) noexcept;
    [[gnu::noinline]] void add_job(Partner& from, Bytes message) noexcept;
    /// Returns false if the window's first job must wait.
    bool start_job(Window& window) noexcept;
    void end_job(Window& window, Result result) noexcept;

    const ProtocolFace transport_;
    std::vector<Window*> with_jobs_;
    Effects effects_;
    Layout layout_;  // of the access that is being carried out
};

}  // namespace vrdma::windows
