// What vrdma-bench times. Both ranks make the same calls on it.
#pragma once

#include <mpi.h>

#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "bench/options.hpp"
#include "bench/world.hpp"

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
    /// The seconds that count toward the figure.
    [[nodiscard]] virtual double clock() const { return MPI_Wtime(); }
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

    /// These two are what --touch does, to rows of `width` bytes whose starts lie `stride` apart.
    /// Their loops are as tight as a program's, or they would take longer than a column's message.
    void rewrite(std::byte* data, std::size_t width, std::size_t rows = 1, std::size_t stride = 0) {
        const std::uint64_t value = ++sum_;
        if (width == sizeof value) {
            for (std::size_t row = 0; row < rows; ++row) {
                std::memcpy(data + row * stride, &value, sizeof value);
            }
        } else if (width > 0) {
            for (std::size_t row = 0; row < rows; ++row) {
                std::memset(data + row * stride, static_cast<int>(value), width);
            }
        }
    }
    void read(const std::byte* data, std::size_t width, std::size_t rows = 1,
              std::size_t stride = 0) {
        constexpr std::size_t cache_line = 64;
        std::uint64_t sum = 0;
        if (width == sizeof sum) {
            for (std::size_t row = 0; row < rows; ++row) {
                sum += std::to_integer<unsigned>(data[row * stride]);
            }
        } else {
            for (std::size_t row = 0; row < rows; ++row) {
                for (std::size_t column = 0; column < width; column += cache_line) {
                    sum += std::to_integer<unsigned>(data[row * stride + column]);
                }
            }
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

/// Keeps the core busy for that much of its own time. Time that goes to another thread is extra.
void compute(double seconds);

using MakeWorkload = std::unique_ptr<Workload>(const Options& options, Test test, std::size_t size,
                                               int rank);
MakeWorkload make_exchange, make_puts, make_copies, make_face, make_halo, make_collective,
    make_calls, make_waiting;

}  // namespace vrdma::bench
