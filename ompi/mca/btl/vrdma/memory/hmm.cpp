#include "memory/hmm.hpp"

#include <fstream>
#include <string>

namespace vrdma {
namespace {

std::string first_line_of(const std::filesystem::path& file) {
    std::string line;
    std::getline(std::ifstream(file), line);
    return line;
}

}  // namespace

/// Only a driver that has been started can say, and starting it is the program's to do. Until then
/// we go by the kernel's modules: only NVIDIA's open ones have HMM, and it can be switched off.
bool may_use_hmm(cuda_reg::Gpu* gpu, const std::filesystem::path& root) {
    if (const std::optional<bool> answer = gpu != nullptr ? gpu->uses_hmm() : std::nullopt) {
        return *answer;
    }
    return first_line_of(root / "proc/driver/nvidia/version").find("Open Kernel Module") !=
               std::string::npos &&
           first_line_of(root / "sys/module/nvidia_uvm/parameters/uvm_disable_hmm") != "Y";
}

}  // namespace vrdma
