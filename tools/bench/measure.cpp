#include "bench/measure.hpp"

#include <mpi.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace vrdma::bench {
namespace {

/// One round trip, or one window and its answer.
class Exchange {
  public:
    Exchange(const Options& options, Test test, std::size_t size, int rank)
        : verify_(options.verify),
          ping_pong_(test == Test::latency),
          rank_(rank),
          size_(size),
          requests_(ping_pong_ ? 2 : options.window),
          // As in OSU's, a window's messages share one buffer, unless each is to be checked.
          stride_(verify_ || ping_pong_ ? size : 0),
          buffer_(options.places.at(rank), size + stride_ * (messages() - 1)) {
        buffer_.fill(0, buffer_.size(), 0);
    }

    [[nodiscard]] std::size_t messages() const { return requests_.size(); }

    /// Returns the seconds that they took.
    double repeat(std::size_t count) {
        if (!verify_) {
            return timed(count);
        }
        double seconds = 0;
        for (std::size_t i = 0; i < count; ++i) {
            fill();
            seconds += timed(1);
            check();
        }
        return seconds;
    }

  private:
    [[nodiscard]] int sender(std::size_t message) const {
        return ping_pong_ ? static_cast<int>(message) : 0;
    }

    double timed(std::size_t count) {
        MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        for (std::size_t i = 0; i < count; ++i) {
            ping_pong_ ? round_trip() : window();
        }
        return MPI_Wtime() - start;
    }

    void pass(int from, std::byte* data, std::size_t size) const {
        if (from == rank_) {
            MPI_Send(data, static_cast<int>(size), MPI_BYTE, 1 - rank_, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(data, static_cast<int>(size), MPI_BYTE, from, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        }
    }

    void round_trip() {
        pass(0, buffer_.data(), size_);
        pass(1, buffer_.data() + stride_, size_);
    }

    void window() {
        const int count = static_cast<int>(size_);
        for (std::size_t i = 0; i < messages(); ++i) {
            std::byte* data = buffer_.data() + i * stride_;
            if (rank_ == 0) {
                MPI_Isend(data, count, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests_[i]);
            } else {
                MPI_Irecv(data, count, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests_[i]);
            }
        }
        MPI_Waitall(static_cast<int>(messages()), requests_.data(), MPI_STATUSES_IGNORE);
        pass(1, nullptr, 0);
    }

    void fill() {
        first_seed_ += messages();
        for (std::size_t i = 0; i < messages(); ++i) {
            if (sender(i) == rank_) {
                buffer_.fill(i * stride_, size_, first_seed_ + i);
            }
        }
    }

    void check() const {
        for (std::size_t i = 0; i < messages(); ++i) {
            if (const auto wrong = buffer_.check(i * stride_, size_, first_seed_ + i)) {
                throw std::runtime_error("byte " + std::to_string(*wrong) + " of a message of " +
                                         std::to_string(size_) + " bytes is wrong");
            }
        }
    }

    bool verify_;
    bool ping_pong_;
    int rank_;
    std::size_t size_;
    std::vector<MPI_Request> requests_;
    std::size_t stride_;
    Buffer buffer_;
    std::uint64_t first_seed_ = 0;
};

/// Warms up with ever more exchanges, and from the last of them judges how many fill the time.
std::size_t iterations_for(Exchange& exchange, double seconds) {
    for (std::size_t count = 1;; count *= 4) {
        const double start = MPI_Wtime();
        exchange.repeat(count);
        double spent = MPI_Wtime() - start;
        MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (spent >= seconds / 10) {
            return static_cast<std::size_t>(static_cast<double>(count) * seconds / spent) + 1;
        }
    }
}

}  // namespace

double measure(const Options& options, Test test, std::size_t size, int rank) {
    Exchange exchange(options, test, size, rank);
    exchange.repeat(1);  // connects, registers and touches pages
    const std::size_t count =
        options.iterations ? *options.iterations : iterations_for(exchange, options.seconds);
    return exchange.repeat(count) / static_cast<double>(count * exchange.messages());
}

}  // namespace vrdma::bench
