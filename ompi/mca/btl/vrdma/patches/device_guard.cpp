#include "patches/device_guard.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <csignal>

#include "memory/mappings.hpp"
#include "openmpi/mpi.hpp"

#include "openmpi/messages.hpp"

namespace vrdma::mca::device_guard {
namespace {

// The driver's cuPointerGetAttribute. It is declared here because a build without cuda.h needs this
// guard too.
int (*get_attribute)(void* value, int attribute, std::uintptr_t address) = nullptr;
constexpr int memory_type_attribute = 2;
constexpr unsigned device_memory_type = 2;

struct sigaction earlier {};
/// The code of Open MPI's core and of its bindings, which are two libraries from 6.0 on.
std::array<AddressRange, 2> mpi_code{};
/// Made in advance, since a signal handler may not allocate.
const std::string* complaint = nullptr;

bool is_in_mpi() {
    std::array<void*, 64> frames{};
    const int depth = backtrace(frames.data(), frames.size());
    return std::ranges::any_of(std::span(frames).first(depth), [](const void* frame) {
        return mpi_code[0].contains(frame) || mpi_code[1].contains(frame);
    });
}

void on_fault(int number, siginfo_t* fault, void* context) {
    if (unsigned type = 0;
        fault->si_code == SEGV_ACCERR &&
        get_attribute(&type, memory_type_attribute, to_wire(fault->si_addr)) == 0 &&
        type == device_memory_type && is_in_mpi()) {
        [[maybe_unused]] const ssize_t written =
            write(STDERR_FILENO, complaint->data(), complaint->size());
        _exit(EXIT_FAILURE);
    }
    if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {  // NOLINT: its macros
        sigaction(number, &earlier, nullptr);
        raise(number);
    } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
        earlier.sa_sigaction(number, fault, context);
    } else {
        earlier.sa_handler(number);
    }
}

const char* likely_cause(bool cuda_copies, bool has_driver) {
    if (!ompi::passes_device_buffers) {
        return "device-without-cuda";
    }
    if (!cuda_copies) {
        return "device-copies-off";
    }
    return has_driver ? "device-unexpected" : "device-unbuilt";
}

bool is_installed() {
    struct sigaction present {};
    sigaction(SIGSEGV, nullptr, &present);
    return present.sa_sigaction == on_fault;
}

}  // namespace

void start(bool cuda_copies, bool has_driver) {
    // Install the handler only once. After an earlier MPI Session, the program may have put its own
    // in front of ours.
    void* driver = complaint == nullptr ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) : nullptr;
    void* function = driver != nullptr ? dlsym(driver, "cuPointerGetAttribute") : nullptr;
    if (function == nullptr) {
        return;
    }
    get_attribute = reinterpret_cast<decltype(get_attribute)>(function);
    mpi_code = {code_around(reinterpret_cast<const void*>(ompi_comm_free)),
                code_around(dlsym(RTLD_DEFAULT, "PMPI_Init"))};
    complaint = new std::string(text_of({likely_cause(cuda_copies, has_driver), {}}));
    sigaction(SIGSEGV, nullptr, &earlier);
    struct sigaction action = earlier;
    action.sa_sigaction = on_fault;
    action.sa_flags |= SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
}

void stop() {
    if (is_installed()) {
        sigaction(SIGSEGV, &earlier, nullptr);
        delete std::exchange(complaint, nullptr);
    }
}

}  // namespace vrdma::mca::device_guard
