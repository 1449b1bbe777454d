// Rank 0's GPU by itself: a copy into pinned host memory and one back. No staged transfer can
// outrun it.
#include "bench/cuda.hpp"
#include "bench/workload.hpp"

namespace vrdma::bench {
namespace {

class Copies final : public Workload {
  public:
    Copies(std::size_t size, int rank)
        : size_(size),
          host_(Place::host, size),
          device_(rank == 0 ? Place::device : Place::host, 2 * size),
          works_(rank == 0 && size > 0) {
        if (works_) {
            cuda::call("cuMemHostRegister_v2", host_.data(), size, 0U);
        }
    }
    ~Copies() override {
        if (works_) {
            cuda::call("cuMemHostUnregister", host_.data());
        }
    }

    [[nodiscard]] std::size_t messages() const override { return 2; }

    void run(std::size_t rounds) override {
        for (std::size_t round = 0; works_ && round < rounds; ++round) {
            cuda::call("cuMemcpyAsync", host_.data(), device_.data(), size_, nullptr);
            cuda::call("cuMemcpyAsync", device_.data() + size_, host_.data(), size_, nullptr);
            cuda::call("cuStreamSynchronize", nullptr);
        }
    }

    void fill() override { device_.fill(0, size_, ++seed_); }
    void check() override { expect(device_, works_ ? size_ : 0, size_, seed_); }

  private:
    std::size_t size_;
    Buffer host_;
    Buffer device_;
    bool works_;
    std::uint64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_copies(const Options& /*options*/, Test /*test*/, std::size_t size,
                                      int rank) {
    return std::make_unique<Copies>(size, rank);
}

}  // namespace vrdma::bench
