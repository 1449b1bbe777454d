// What vrdma-bench times. Both ranks make the same calls on it.
#pragma once

#include <mpi.h>

#include <cstring>
#include <functional>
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

    /// For overlap: what a rank does before it waits, and the seconds of the last round.
    std::function<void()> pause;
    double in_mpi = 0;
    double paused = 0;

  protected:
    void take_pause() {
        if (pause) {
            const double start = MPI_Wtime();
            pause();
            paused = MPI_Wtime() - start;
        }
    }

    /// These two are what --touch does.
    void rewrite(std::byte* data, std::size_t size) {
        if (size == sizeof sum_) {  // a call would take longer than a column's message
            std::memcpy(data, &++sum_, sizeof sum_);
        } else {
            std::memset(data, static_cast<int>(++sum_), size);
        }
    }
    void read(const std::byte* data, std::size_t size) {
        constexpr std::size_t cache_line = 64;
        std::uint64_t sum = 0;
        for (std::size_t i = 0; i < size; i += cache_line) {
            sum += std::to_integer<unsigned>(data[i]);
        }
        sum_ += sum;
    }

    static void expect(const Buffer& buffer, std::size_t offset, std::size_t size,
                       std::uint64_t seed) {
        if (const auto wrong = buffer.check(offset, size, seed)) {
            throw std::runtime_error("byte " + std::to_string(*wrong) + " of a message of " +
                                     std::to_string(size) + " bytes is wrong");
        }
    }

  private:
    std::uint64_t sum_ = 0;
};

using MakeWorkload = std::unique_ptr<Workload>(const Options& options, Test test, std::size_t size,
                                               int rank);
MakeWorkload make_exchange, make_puts, make_copies, make_face, make_halo, make_collective;

}  // namespace vrdma::bench
