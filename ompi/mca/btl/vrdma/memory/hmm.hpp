// With heterogeneous memory management (HMM), a GPU kernel may use any of the program's memory,
// such as that of malloc(). NVIDIA's driver refuses that for a mapping which a userfaultfd watches.
#pragma once

#include <filesystem>

#include "cuda_reg/gpu.hpp"

namespace vrdma {

/// Whether a GPU uses HMM, or may once the program has started CUDA. `gpu` is null if vrdma has not
/// loaded the driver. `root` is where the folders proc and sys are.
bool may_use_hmm(cuda_reg::Gpu* gpu, const std::filesystem::path& root = "/");

}  // namespace vrdma
