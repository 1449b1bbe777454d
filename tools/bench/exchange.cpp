// Sends and receives: one round trip, or one window and its answer.
#include <mpi.h>

#include <deque>
#include <thread>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Exchange final : public Workload {
  public:
    Exchange(const Options& options, Test test, std::size_t size, int rank)
        : touch_(options.touch),
          reverse_(options.reverse),
          ping_pong_(test == Test::latency && !options.both_ways),
          senders_(test == Test::latency || options.both_ways ? 2 : 1),
          answered_(senders_ == 1),
          rank_(rank),
          size_(size),
          requests_(senders_ * (test == Test::latency ? 1 : options.window)),
          // As in OSU's, a sender's messages share one buffer, unless each is to be looked at.
          slots_(options.verify || options.touch ? requests_.size() : senders_),
          buffer_(options.places.at(rank), slots_ * size, options.allocator) {
        buffer_.fill(0, buffer_.size(), 0);
        MPI_Comm_dup(world, &ranks_);
    }
    ~Exchange() override { MPI_Comm_free(&ranks_); }

    [[nodiscard]] std::size_t messages() const override { return requests_.size(); }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            ping_pong_ ? round_trip() : window();
        }
    }

    void fill() override {
        first_seed_ += messages();
        for (std::size_t i = 0; i < messages(); ++i) {
            if (is_mine(i)) {
                buffer_.fill(offset(i), size_, first_seed_ + i);
            }
        }
    }

    void check() override {
        for (std::size_t i = 0; i < messages(); ++i) {
            expect(buffer_, offset(i), size_, first_seed_ + i);
        }
    }

  private:
    // With one or two senders, a mask does the work of a division, which would show at 8 bytes.
    [[nodiscard]] std::size_t sender(std::size_t message) const { return message & (senders_ - 1); }
    [[nodiscard]] bool is_mine(std::size_t message) const {
        return static_cast<int>(sender(message)) == rank_;
    }
    [[nodiscard]] std::size_t offset(std::size_t message) const {
        return (slots_ == senders_ ? sender(message) : message) * size_;
    }

    void round_trip() {
        for (std::size_t i = 0; i < 2; ++i) {
            std::byte* data = buffer_.data() + offset(i);
            if (is_mine(i)) {
                touch_ ? rewrite(data, size_) : void();
                MPI_Send(data, static_cast<int>(size_), MPI_BYTE, 1 - rank_, 0, ranks_);
            } else {
                MPI_Recv(data, static_cast<int>(size_), MPI_BYTE, 1 - rank_, 0, ranks_,
                         MPI_STATUS_IGNORE);
                touch_ ? read(data, size_) : void();
            }
        }
    }

    void window() {
        const int count = static_cast<int>(size_);
        const auto tag = [this](std::size_t i) { return reverse_ ? static_cast<int>(i) : 0; };
        for (std::size_t posted = 0; posted < messages(); ++posted) {
            const std::size_t i = reverse_ ? messages() - 1 - posted : posted;
            if (!is_mine(i)) {
                MPI_Irecv(buffer_.data() + offset(i), count, MPI_BYTE, 1 - rank_, tag(i), ranks_,
                          &requests_[i]);
            }
        }
        for (std::size_t i = 0; i < messages(); ++i) {
            if (is_mine(i)) {
                touch_ ? rewrite(buffer_.data() + offset(i), size_) : void();
                MPI_Isend(buffer_.data() + offset(i), count, MPI_BYTE, 1 - rank_, tag(i), ranks_,
                          &requests_[i]);
            }
        }
        MPI_Waitall(static_cast<int>(messages()), requests_.data(), MPI_STATUSES_IGNORE);
        for (std::size_t i = 0; touch_ && i < messages(); ++i) {
            is_mine(i) ? void() : read(buffer_.data() + offset(i), size_);
        }
        if (answered_ && rank_ == 1) {
            MPI_Send(nullptr, 0, MPI_BYTE, 0, 0, ranks_);
        } else if (answered_) {
            MPI_Recv(nullptr, 0, MPI_BYTE, 1, 0, ranks_, MPI_STATUS_IGNORE);
        }
    }

    bool touch_;
    bool reverse_;
    bool ping_pong_;
    std::size_t senders_;
    bool answered_;
    int rank_;
    std::size_t size_;
    std::vector<MPI_Request> requests_;
    std::size_t slots_;
    Buffer buffer_;
    MPI_Comm ranks_ = MPI_COMM_NULL;
    std::uint64_t first_seed_ = 0;
};

/// An Exchange for each of several threads.
class Team final : public Workload {
  public:
    Team(const Options& options, Test test, std::size_t size, int rank) {
        while (members_.size() < options.threads) {
            members_.emplace_back(options, test, size, rank);
        }
    }

    [[nodiscard]] std::size_t messages() const override {
        return members_.size() * members_.front().messages();
    }
    void run(std::size_t rounds) override {
        std::deque<std::jthread> threads;
        for (Exchange& member : members_) {
            threads.emplace_back([&member, rounds] { member.run(rounds); });
        }
    }
    void fill() override {
        for (Exchange& member : members_) {
            member.fill();
        }
    }
    void check() override {
        for (Exchange& member : members_) {
            member.check();
        }
    }

  private:
    std::deque<Exchange> members_;
};

}  // namespace

std::unique_ptr<Workload> make_exchange(const Options& options, Test test, std::size_t size,
                                        int rank) {
    if (options.threads > 1) {
        return std::make_unique<Team>(options, test, size, rank);
    }
    return std::make_unique<Exchange>(options, test, size, rank);
}

}  // namespace vrdma::bench
