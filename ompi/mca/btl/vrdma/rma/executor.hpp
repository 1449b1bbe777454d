// Atomic operations that the owner of the word carries out, because no RDMA device does.
#pragma once

#include "rma/staging.hpp"

namespace vrdma::rma {

class Executor {
  public:
    explicit Executor(Staging& staging) : staging_(staging) {}

    /// `operation.remote` lies in our own `operation.memory`. The old word goes to `local`.
    void start(Transfer& operation) noexcept;

    [[nodiscard]] bool idle() const noexcept { return on_device_.empty(); }
    int progress() noexcept;

  private:
    void end(Result result) noexcept;

    Staging& staging_;
    // Device words are read, changed and written back, so these go one at a time.
    Queue<Copy> on_device_;
    bool has_begun_ = false;  // the first of them
};

}  // namespace vrdma::rma
