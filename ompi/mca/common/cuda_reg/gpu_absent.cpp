// Takes the place of gpu.cpp and driver.cpp in a build without CUDA's headers.
#include "cuda_reg/gpu.hpp"

cuda_reg::Gpu* cuda_reg::Gpu::load() noexcept {
    return nullptr;
}
