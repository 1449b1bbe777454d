// A ping-pong by each of the other calls that send, receive and wait.
#include <array>
#include <vector>

#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Calls final : public Workload {
  public:
    Calls(const Options& options, Test test, std::size_t size, int rank)
        : test_(test),
          touches_(options.touch),
          rank_(rank),
          peer_(test == Test::self ? rank : 1 - rank),
          size_(size),
          count_(static_cast<int>(size)),
          parts_(test == Test::faces || test == Test::reorder ? most_parts : 1),
          turns_(test == Test::cold && !options.verify ? cold_bytes / (size + page) + 1 : 1),
          out_(options.places.at(rank), turns_ * stride()),
          in_(options.places.at(rank), turns_ * stride()) {
        out_.fill(0, out_.size(), 0);
        in_.fill(0, in_.size(), 0);
        if (test == Test::bsend) {
            attached_.resize(4 * (size + MPI_BSEND_OVERHEAD));
            MPI_Buffer_attach(attached_.data(), static_cast<int>(attached_.size()));
        }
    }
    ~Calls() override {
        void* buffer = nullptr;
        int size = 0;
        if (test_ == Test::bsend) {
            MPI_Buffer_detach(&buffer, &size);
        }
    }

    [[nodiscard]] std::size_t messages() const override { return is_swap() ? 1 : 2; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; round < rounds; ++round) {
            turn_ = turn_ + 1 < turns_ ? turn_ + 1 : 0;
            std::byte* out = out_.data() + turn_ * stride();
            std::byte* in = in_.data() + turn_ * stride();
            if (is_swap()) {
                touches_ ? rewrite(out, parts_ * size_) : void();
                swap(out, in);
                touches_ ? read(in, parts_ * size_) : void();
                continue;
            }
            for (int sender = 0; sender < 2; ++sender) {
                sender == rank_ ? send(out) : receive(in);
            }
        }
    }

    void fill() override { out_.fill(0, parts_ * size_, (seed_ += 2) + rank_); }
    void check() override { expect(in_, 0, parts_ * size_, seed_ + peer_); }

  private:
    static constexpr int most_parts = 6;
    static constexpr std::size_t page = 4096;
    static constexpr std::size_t cold_bytes = std::size_t{128} << 20U;  // more than any cache

    [[nodiscard]] bool is_swap() const { return parts_ > 1 || test_ == Test::self; }
    [[nodiscard]] std::size_t stride() const { return parts_ * size_ + page; }

    void send(std::byte* data) {
        touches_ ? rewrite(data, size_) : void();
        const auto call = test_ == Test::ssend   ? MPI_Ssend
                          : test_ == Test::bsend ? MPI_Bsend
                                                 : MPI_Send;
        call(data, count_, MPI_BYTE, peer_, 0, world);
    }

    void receive(std::byte* data) {
        MPI_Status status{};
        int count = count_;
        if (test_ == Test::mprobe) {
            MPI_Message message = MPI_MESSAGE_NULL;
            MPI_Mprobe(peer_, MPI_ANY_TAG, world, &message, &status);
            MPI_Get_count(&status, MPI_BYTE, &count);
            MPI_Mrecv(data, count, MPI_BYTE, &message, &status);
        } else if (test_ == Test::waitany || test_ == Test::waitsome || test_ == Test::test) {
            receive_by_request(data, status);
        } else {
            for (int found = 0; test_ == Test::iprobe && found == 0;) {
                MPI_Iprobe(peer_, 0, world, &found, &status);
            }
            if (test_ == Test::probe) {
                MPI_Probe(MPI_ANY_SOURCE, 0, world, &status);
            }
            MPI_Recv(data, count, MPI_BYTE, peer_, 0, world, &status);
        }
        touches_ ? read(data, size_) : void();
    }

    // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows none of these waits
    void receive_by_request(std::byte* data, MPI_Status& status) const {
        MPI_Request request = MPI_REQUEST_NULL;
        int index = 0;
        int ended = 0;
        MPI_Irecv(data, count_, MPI_BYTE, peer_, 0, world, &request);
        while (request != MPI_REQUEST_NULL) {
            test_ == Test::waitany    ? MPI_Waitany(1, &request, &index, &status)
            : test_ == Test::waitsome ? MPI_Waitsome(1, &request, &ended, &index, &status)
                                      : MPI_Test(&request, &ended, &status);
        }
    }

    // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

    void swap(const std::byte* out, std::byte* in) {
        const bool are_early = test_ == Test::reorder;
        for (int part = 0; part < parts_ && !are_early; ++part) {
            MPI_Irecv(in + part * size_, count_, MPI_BYTE, peer_, part, world,
                      &requests_.at(parts_ + part));
        }
        for (int part = 0; part < parts_; ++part) {
            MPI_Isend(out + part * size_, count_, MPI_BYTE, peer_, part, world,
                      &requests_.at(part));
        }
        for (int part = parts_ - 1; part >= 0 && are_early; --part) {
            MPI_Recv(in + part * size_, count_, MPI_BYTE, peer_, part, world, statuses_.data());
        }
        MPI_Waitall(are_early ? parts_ : 2 * parts_, requests_.data(), statuses_.data());
    }

    Test test_;
    bool touches_;
    int rank_;
    int peer_;
    std::size_t size_;
    int count_;
    int parts_;
    std::size_t turns_;  // places that the buffers have for a message
    std::size_t turn_ = 0;
    Buffer out_;
    Buffer in_;
    std::vector<std::byte> attached_;
    std::array<MPI_Request, std::size_t{2} * most_parts> requests_{};
    std::array<MPI_Status, std::size_t{2} * most_parts> statuses_{};
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_calls(const Options& options, Test test, std::size_t size,
                                     int rank) {
    return std::make_unique<Calls>(options, test, size, rank);
}

}  // namespace vrdma::bench
