// Takes the place of CudaGpu and the driver in a build without CUDA's headers.
#include "cuda_reg/gpu.hpp"

std::unique_ptr<cuda_reg::Gpu> cuda_reg::Gpu::load() {
    return nullptr;
}
