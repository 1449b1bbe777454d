// What vrdma-bench times. Both ranks make the same calls on it.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "bench/options.hpp"

namespace vrdma::bench {

class Workload {
  public:
    Workload() = default;
    Workload(const Workload&) = delete;
    Workload& operator=(const Workload&) = delete;
    virtual ~Workload() = default;

    /// In one round.
    [[nodiscard]] virtual std::size_t messages() const = 0;
    virtual void run(std::size_t rounds) = 0;
    /// Before and after each round that is verified. check() throws std::runtime_error.
    virtual void fill() = 0;
    virtual void check() = 0;

  protected:
    static void expect(const Buffer& buffer, std::size_t offset, std::size_t size,
                       std::uint64_t seed) {
        if (const auto wrong = buffer.check(offset, size, seed)) {
            throw std::runtime_error("byte " + std::to_string(*wrong) + " of a message of " +
                                     std::to_string(size) + " bytes is wrong");
        }
    }
};

using MakeWorkload = std::unique_ptr<Workload>(const Options& options, Test test, std::size_t size,
                                               int rank);
MakeWorkload make_exchange, make_puts, make_copies, make_face, make_allreduce;

}  // namespace vrdma::bench
