// A kernel that keeps the GPU busy for a given time.
#pragma once

#include "bench/cuda.hpp"

namespace vrdma::bench {

class Spinner {
  public:
    /// In the calling thread's context, with which it ends.
    Spinner() {
        constexpr const char* ptx = R"(
            .version 6.3
            .target sm_50
            .address_size 64
            .visible .entry spin(.param .u64 nanoseconds) {
                .reg .u64 end, now;
                .reg .pred early;
                ld.param.u64 end, [nanoseconds];
                mov.u64 now, %globaltimer;
                add.u64 end, end, now;
            again:
                mov.u64 now, %globaltimer;
                setp.lt.u64 early, now, end;
                @early bra again;
                ret;
            })";
        void* module = nullptr;
        cuda::call("cuModuleLoadData", &module, ptx);
        cuda::call("cuModuleGetFunction", &function_, module, "spin");
    }

    /// A null stream is the default one.
    void launch(double seconds, void* stream = nullptr) const {
        constexpr unsigned blocks = 128;
        constexpr unsigned threads = 128;
        auto nanoseconds = static_cast<std::uint64_t>(seconds * 1e9);
        void* argument = &nanoseconds;
        cuda::call("cuLaunchKernel", function_, blocks, 1U, 1U, threads, 1U, 1U, 0U, stream,
                   &argument, nullptr);
    }

  private:
    void* function_ = nullptr;
};

}  // namespace vrdma::bench
